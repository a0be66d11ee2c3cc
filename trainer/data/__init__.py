"""Rollouts on disk and in memory."""
