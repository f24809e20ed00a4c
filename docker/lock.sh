#!/bin/sh
# Lets a server start beyond loopback before anyone has a token, and lets nobody in.
# From an index's first token on, every request needs one. This one is thrown away, so no log holds a secret.
set -eu
tokens=$(epcache token list --json)
case $tokens in
*'"id"'*) ;;
*) epcache token create "thrown away by epcache-lock" --scope read --expires 1s >/dev/null ;;
esac
