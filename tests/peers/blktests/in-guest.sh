#!/bin/bash
# The guest's side of tests/peers/blktests/run. The arguments name the tests.
set -euo pipefail

# blktests cannot parse a release such as 6.12.1+deb12-amd64, and then drops tests without a word.
release=$(uname -r)
plain=${release%%[!.0-9]*}
ln -s "$release" "/lib/modules/$plain"
ln -s "config-$release" "/boot/config-$plain"
mkdir /run/plain-release
cat >/run/plain-release/uname <<END
#!/bin/sh
if [ "\$*" = -r ]; then echo $plain; else exec $(command -v uname) "\$@"; fi
END
chmod +x /run/plain-release/uname
PATH=/run/plain-release:$PATH

# The shared directory is too slow to work in.
trap 'cp -r /run/results "$SHARE"' EXIT
cd "$BLKTESTS_DIR"
export NVMET_TRTYPES=$TRANSPORT NVMET_BLKDEV_TYPES=file USE_RXE=1
# Some tests write the whole disk, so it is large only if a test puts XFS on it.
export DISK_SIZE=32M
if (cd tests && grep -q _have_xfs "$@"); then DISK_SIZE=350M; fi
NVME_IMG_SIZE=$DISK_SIZE ./check --output /run/results "$@"
