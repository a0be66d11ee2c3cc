#!/bin/sh
# Makes sure that redis-server is on the PATH. A conda-forge build goes into the directory $1.
set -u
command -v redis-server >/dev/null && exit 0

for conda in micromamba mamba conda; do
  if command -v "$conda" >/dev/null; then
    echo "Installing conda-forge's redis-server in $1"
    "$conda" create --yes --quiet --prefix "$PWD/$1" --override-channels -c conda-forge \
      redis-server && exit 0
  fi
done
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  echo "Installing Debian's redis-server"
  apt-get update -qq && apt-get install -y -qq --no-install-recommends redis-server && exit 0
fi

cat >&2 <<'END'
redis-server is not on the PATH. Install it with one of these, and try again:
  sudo apt-get install redis-server
  conda install -c conda-forge redis-server
  brew install redis
END
exit 1
