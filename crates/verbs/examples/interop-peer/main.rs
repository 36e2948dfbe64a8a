//! Plays the other end of rdma-core's example programs and of perftest 4.5, on the engine.
//!
//! `interop-peer TEST LOCAL_IP SERVER:PORT BYTES COUNT` is the server if `SERVER` is `LOCAL_IP`.
//!
//! | `TEST` | The other end |
//! |---|---|
//! | `rc`, `uc`, `ud` | The server of `ibv_*_pingpong` |
//! | `send`, `write`, `read`, `atomic` | Either end of `ib_*_bw` |
//! | `udaddy` | Either end of `udaddy` |
//! | `mckey-send`, `mckey-receive` | `mckey`, with a multicast group as `SERVER` |

mod datagrams;
mod perftest;
mod pingpong;

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use longbus_verbs::{Completion, CompletionQueue, Device, Domain, Gid, Options, Payload, Provider};

type Result<T = (), E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// Enough for a peer under emulation on a loaded machine.
const TIMEOUT: Duration = Duration::from_secs(90);
/// The first PSN that we send: so close to the end that every run wraps around.
const PSN: u32 = 0xff_fff8;

/// One run against a tool that swaps queue pair numbers over TCP, and connects by hand.
struct Run {
    domain: Domain,
    stream: TcpStream,
    is_server: bool,
    size: usize,
    count: usize,
}

impl Run {
    /// Sends `ours`, and reads as many bytes.
    fn swap(&mut self, ours: &[u8]) -> Result<Vec<u8>> {
        let mut theirs = vec![0; ours.len()];
        self.stream.write_all(ours)?;
        self.stream.read_exact(&mut theirs)?;
        Ok(theirs)
    }

    /// Swaps lines of hexadecimal fields between colons.
    fn swap_fields(&mut self, ours: &str) -> Result<Vec<u128>> {
        let theirs = String::from_utf8(self.swap(format!("{ours}\0").as_bytes())?)?;
        let fields = theirs.trim_end_matches([':', '\0']).split(':');
        Ok(fields.map(|field| u128::from_str_radix(field, 16)).collect::<Result<_, _>>()?)
    }
}

fn gid(bits: u128) -> Gid {
    Gid(bits.to_be_bytes())
}

/// Waits for completions, all of which must be successes.
fn completions<P: Payload>(queue: &mut CompletionQueue<P>) -> Result<Vec<Completion<P>>> {
    let mut done = Vec::new();
    queue.wait(&mut done, TIMEOUT)?;
    done.iter().try_for_each(|done| done.status.clone())?;
    Ok(done)
}

fn check(holds: bool, otherwise: &str) -> Result {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [test, local, server, size, count] = &arguments[..] else {
        return Err("usage: interop-peer TEST LOCAL_IP SERVER:PORT BYTES COUNT".into());
    };
    let (local, server): (IpAddr, SocketAddr) = (local.parse()?, server.parse()?);
    let mut options = Options::default();
    options.provider = Some(Provider::Engine);
    let domain = Domain::new(&Device::open(local, &options)?)?;
    let size = size.parse()?;
    let count = count.parse()?;
    let is_server = server.ip() == local;
    let end = || datagrams::End::new(&domain, size, count);
    let run = || -> Result<Run> {
        let stream = if is_server {
            TcpListener::bind(server)?.accept()?.0
        } else {
            TcpStream::connect(server)?
        };
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_nodelay(true)?;
        Ok(Run { domain: domain.clone(), stream, is_server, size, count })
    };
    match test.as_str() {
        "udaddy" if is_server => end()?.udaddy_server(server.port())?,
        "udaddy" => end()?.udaddy_client(server)?,
        "mckey-send" | "mckey-receive" => end()?.mckey(server, test == "mckey-send")?,
        "rc" | "uc" | "ud" => pingpong::run(&mut run()?, test)?,
        _ => perftest::run(&mut run()?, test)?,
    }
    let counters = domain.device().counters();
    println!("{test}: {counters:?}");
    check(counters.contains(&("garbage".into(), 0)), "some packets did not decode")
}
