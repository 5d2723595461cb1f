# What the checks share. Each runs from the top of the repository, with a scratch folder that goes when it ends.
# shellcheck shell=bash
set -Eeuo pipefail
trap '((BASH_SUBSHELL)) || echo "failed: $0, line $LINENO: $BASH_COMMAND" >&2' ERR
cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit

# shellcheck disable=SC2034
model=google-t5/t5-small
scratch=$(mktemp -d)
# shellcheck disable=SC2046
trap 'kill -KILL $(jobs -p) 2>/dev/null || true; wait 2>/dev/null; rm -rf --one-file-system "$scratch"' EXIT

fail() {
  echo "failed: $*" >&2
  exit 1
}

# need COMMAND:PACKAGE...: installs Debian's package for each command that is missing.
need() {
  local missing=() pair
  for pair in "$@"; do command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}"); done
  ((${#missing[@]})) || return 0
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# From below the range that the kernel gives to outgoing connections, one of which could take it meanwhile.
free_port() {
  until python3 -c 'import random, socket
port = random.randrange(10000, 32768)
socket.socket().bind(("127.0.0.1", port))
print(port)' 2>/dev/null; do :; done
}

# await PID LOG COMMAND...: repeats the command until it succeeds, for as long as the process lives.
await() {
  local pid=$1 log=$2 deadline=$((SECONDS + 600))
  shift 2
  until "$@" >/dev/null 2>&1; do
    if ! kill -0 "$pid" 2>/dev/null || ((SECONDS > deadline)); then
      tail -n 20 "$log" >&2
      fail "never succeeded: $*"
    fi
    sleep 0.2
  done
}

get() {
  curl --silent --show-error --fail --noproxy '*' --max-time 300 "$@"
}

# serves_t5 URL [WRAPPER...]: the server translates, and has its page.
serves_t5() {
  local url=$1 reply body='{"inputs": "translate English to German: Good morning.", "parameters": {}}'
  shift
  local curl=("$@" curl --silent --show-error --fail --noproxy '*')
  reply=$("${curl[@]}" "$url/generate" --json "$body")
  [[ $reply == *'Guten Morgen.'* ]] || fail "$url answered $reply"
  [[ $("${curl[@]}" -H 'Accept: text/html' "$url/") == *'<title>Penstock'* ]] || fail "$url has no page"
}
