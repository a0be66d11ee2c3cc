"""Making data and scores by running a policy."""
