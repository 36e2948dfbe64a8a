# shellcheck shell=bash
# What the tests of docs/guides/migrating.md share: the page's own commands, and a host that keeps working.
manual=$(realpath docs/guides/migrating.md)
host=nqn.2026-12.org.example:host

longbus() { "$LONGBUS" "$@"; }

# step HEADING NUMBER: runs that block of commands from the page.
step() {
    local commands
    commands=$(awk -v heading="## $1" -v wanted="$2" '
        /^## / { here = $0 == heading }
        /^```$/ { inside = 0 }
        inside && count == wanted
        here && /^```sh$/ { inside = 1; count++ }' "$manual")
    [[ -n $commands ]]
    echo "--- ${SECONDS}s: $commands"
    eval "$commands"
}

await() { timeout 120 bash -c "until $1; do sleep 0.5; done"; }

# connect ADDRESS NQN OPTIONS
connect() {
    echo "transport=tcp,traddr=$1,trsvcid=4420,nqn=$2,reconnect_delay=2,keep_alive_tmo=60,$3,hostnqn=$host,hostid=$(</etc/nvme/hostid)" \
        >/dev/nvme-fabrics
}

# disk NQN NSID: prints its device, once it has one.
disk() {
    local path
    for _ in {1..600}; do
        for path in /sys/class/nvme-subsystem/*/nvme*n*; do
            [[ -b /dev/${path##*/} && $(<"$path/../subsysnqn") == "$1" && $(<"$path/nsid") == "$2" ]] || continue
            echo "/dev/${path##*/}"
            return
        done
        sleep 0.1
    done
    return 1
}

# look FIELDS: what controllers and namespaces say of themselves now, not what the host remembers.
look() {
    local device fields="vid|ssvid|sn|mn|ieee|nn|subnqn|fuses|ioccsz|nsze|uuid|nguid|eui64|anagrpid|$1"
    {
        for device in /dev/nvme?; do nvme id-ctrl "$device"; done
        for device in /dev/nvme?n?; do nvme id-ns "$device" && nvme ns-descs "$device" | sort; done
    } | sed -nE "/^($fields) *:/p; s/.*(lbads:[0-9]+).*in use.*/\1/p"
}

# start_load DEVICE: mounts a new file system, and writes and verifies on it until end_load. Some
# requests are as large as the old target allows.
start_load() {
    mkfs.ext4 -q -E nodiscard "$1"
    mkdir /run/mnt
    mount -o noinit_itable "$1" /run/mnt
    head -c 1M /dev/urandom | tee /run/kept >/run/mnt/kept
    fio --directory /run/mnt --ioengine libaio --direct 1 --rw randwrite --verify crc32c --verify_fatal 1 \
        --verify_state_save 0 --randrepeat 0 --time_based --runtime 800 --trigger-file /run/end --group_reporting \
        --name small --size 4M --rate 500k --bsrange 4k-64k --iodepth 16 --fsync 32 --verify_backlog 64 \
        --name large --size 8M --rate 2M --bs 4M --iodepth 2 --verify_backlog 2 >/run/fio.log &
    load=$!
    loaded=$1
    progress
    dmesg --clear
}

# Waits until fio has read back 8 MiB more.
progress() {
    local sectors goal=
    while [[ -d /proc/$load ]]; do
        read -r _ _ sectors _ <"/sys/block/${loaded##*/}/stat"
        ((sectors < ${goal:=$((sectors + 16384))})) || return 0
        sleep 0.5
    done
    cat /run/fio.log
    return 1
}

# end_load CONTROLLERS: that many have reconnected, and the kernel has said nothing else.
end_load() {
    local usual=(
        'starting error recovery' 'Reconnecting in' 'failed to connect socket: -111' 'Failed reconnect attempt'
        'failed to send request -(32|104)' 'receive failed: +-104' 'Successfully reconnected' 'creating [0-9]+ I/O queues'
        'mapped [0-9/]+ default/read/poll queues' 'no usable path - requeuing I/O' 'callbacks suppressed'
        'qid [0-9]+: (controller )?authenticated' 'failed nvme_keep_alive_end_io' 'hrtimer: interrupt took' ' nvmet(_tcp)?: '
    )
    await "[ \$(dmesg | grep -cE 'Successfully reconnected|Removing controller') = $1 ]"
    progress
    touch /run/end
    wait "$load"
    grep 'err= 0' /run/fio.log
    dmesg | tee /run/dmesg
    if grep -vEf <(printf '%s\n' "${usual[@]}") /run/dmesg; then return 1; fi
    umount /run/mnt
    e2fsck -fn "$loaded"
    mount -o ro "$loaded" /run/mnt
    cmp /run/kept /run/mnt/kept
    umount /run/mnt
}
