//! Either end of `ib_send_bw`, `ib_write_bw`, `ib_read_bw` and `ib_atomic_bw`.

use std::io::Write;

use longbus_verbs::{
    Access, Buffer, CompletionQueue, ExposedMemory, QueuePair, RemoteSlice, Request, Size,
    Transport,
};

use crate::{PSN, Result, Run, check, completions, gid};

const DEPTH: usize = 16;
/// perftest walks through a buffer of at least this size, a cache line at a time.
const CYCLE_BYTES: u32 = 4096;
const CACHE_LINE_BYTES: u32 = 64;

type Queue = CompletionQueue<ExposedMemory>;

pub fn run(run: &mut Run, test: &str) -> Result {
    let domain = run.domain.clone();
    let device = run.domain.device().clone();
    let mut queue = Queue::new(&device, 4096)?;
    let builder = domain.queue_pair(Transport::Rc).access(Access::REMOTE);
    let pair = builder.receive(Size::exact(run.count)).build(&mut queue)?;
    let memory = domain.expose(Buffer::new(run.size.max(CYCLE_BYTES as usize))?, Access::REMOTE)?;

    run.swap(b"6.06\0\0\0\0\0\0\0\0\0\0\0\0")?;
    run.swap(&CYCLE_BYTES.to_be_bytes())?;
    run.swap(&CACHE_LINE_BYTES.to_be_bytes())?;
    let mtu = [b'0' + device.port()?.active_mtu as u8, 0];
    check(run.swap(&mtu)? == mtu, "the two ends have different MTUs")?;

    // One message introduces each end, and serves as a barrier from then on.
    let RemoteSlice { address, key, .. } = memory.remote();
    let octets: String = device.gid().0.iter().map(|octet| format!("{octet:02x}:")).collect();
    let number = pair.number();
    let ours =
        format!("0000:0010:{number:06x}:{PSN:06x}:{key:08x}:{address:016x}:{octets}00000000:");
    let theirs = run.swap_fields(&ours)?;
    let &[_, _, number, psn, key, address, ref octets @ .., _] = &theirs[..] else {
        return Err("a strange greeting".into());
    };
    let bits = octets.iter().fold(0, |bits, octet| bits << 8 | octet);
    let mut peer = device.peer(gid(bits), number.try_into()?)?;
    peer.send_psn = PSN;
    peer.receive_psn = psn.try_into()?;
    peer.ack_timeout = 18;
    pair.connect(&peer)?;
    let receives = if run.is_server && test == "send" { run.count } else { 0 };
    (0..receives).try_for_each(|_| pair.receive(&mut queue, 0, memory.clone()))?;
    for _ in 0..if test == "send" { 3 } else { 2 } {
        run.swap_fields(&ours)?;
    }

    if !run.is_server {
        let remote =
            RemoteSlice { address: address.try_into()?, len: run.size, key: key.try_into()? };
        request(run, test, &pair, &mut queue, remote)?;
    }
    if test != "send" {
        run.swap_fields(&ours)?;
        // The report: size, count, and three rates, which we leave at zero.
        for word in [run.size as u64, run.count as u64, 0, 0, 0] {
            run.swap(&word.to_be_bytes())?;
        }
    }
    run.swap_fields(&ours)?;
    // The tool may have closed its socket by now.
    let _ = run.stream.write_all(b"done\0");
    if run.is_server { audit(run, test, &mut queue, &memory) } else { Ok(()) }
}

fn contents(memory: &ExposedMemory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read_at(0, &mut bytes);
    bytes
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word))
}

/// perftest fills its buffer with random bytes, so no stretch of it is zero.
fn is_filled(bytes: &[u8]) -> bool {
    bytes.chunks(64).all(|chunk| chunk.iter().any(|&byte| byte != 0))
}

/// Sends the requests, and checks what they bring back.
fn request(run: &Run, test: &str, pair: &QueuePair, queue: &mut Queue, to: RemoteSlice) -> Result {
    let mut posted = 0;
    let mut results = Vec::new();
    while results.len() < run.count {
        while posted < run.count.min(results.len() + DEPTH) {
            let local = run.domain.expose(Buffer::new(run.size)?, Access::LOCAL_WRITE)?;
            let request = match test {
                "send" => Request::send(local),
                "write" => Request::write(local, to),
                "read" => Request::read(local, to),
                _ => Request::fetch_add(local, to, 3),
            };
            pair.stage(queue, request)?;
            posted += 1;
        }
        results.extend(completions(queue)?.iter().map(|done| contents(&done.payload)));
    }
    match test {
        "read" => {
            let same = results.iter().all(|result| *result == results[0]);
            check(same && is_filled(&results[0]), "the Reads brought different or missing data")
        }
        "atomic" => {
            let found: Vec<u64> = words(&results.concat()).collect();
            let steady = found.windows(2).all(|pair| pair[1] == pair[0].wrapping_add(3));
            check(steady, "an addition was lost or repeated")?;
            let local = run.domain.expose(Buffer::new(8)?, Access::LOCAL_WRITE)?;
            let last = found[run.count - 1];
            for (compare, expected) in [(last.wrapping_add(3), last.wrapping_add(3)), (0, 77)] {
                pair.post(queue, Request::compare_swap(local.clone(), to, compare, 77))?;
                completions(queue)?;
                check(contents(&local) == u64::to_ne_bytes(expected), "a wrong value was swapped")?;
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Checks what the client's requests left behind.
fn audit(run: &Run, test: &str, queue: &mut Queue, memory: &ExposedMemory) -> Result {
    let mut received = Vec::new();
    while test == "send" && received.len() < run.count {
        received.extend(completions(queue)?);
    }
    check(received.iter().all(|done| done.len == run.size), "a Send had the wrong length")?;
    let bytes = contents(memory);
    match test {
        "send" | "write" => check(is_filled(&bytes[..run.size]), "data is missing"),
        "atomic" => check(words(&bytes).sum::<u64>() == run.count as u64, "the sum is wrong"),
        _ => Ok(()),
    }
}
