//! A TLS client's first bytes, with its identities, into the server's side of the handshake.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use longbus_auth::tls::{Acceptor, Connector, Identity, Key, Progress};

use crate::{Harness, mutate_bytes};

/// The harness.
pub const HARNESS: Harness = Harness { run, seeds, mutate: mutate_bytes };

fn key() -> Key {
    let text = "NVMeTLSkey-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:";
    text.parse::<longbus_auth::Key>().unwrap().into_tls().unwrap()
}

fn pair() -> [UnixStream; 2] {
    let pair: [_; 2] = UnixStream::pair().unwrap().into();
    pair.iter().for_each(|end| end.set_nonblocking(true).unwrap());
    pair
}

fn run(input: &[u8]) {
    let _ = is_answered(input);
}

fn is_answered(input: &[u8]) -> io::Result<bool> {
    let ([mut client, server], mut acceptor) = (pair(), Acceptor::default());
    // In two parts, so that it has to wait for the rest.
    for part in <[_; 2]>::from(input.split_at(input.len() / 2)) {
        client.write_all(part)?;
        acceptor = match acceptor.advance(&server, |_, _| vec![key()])? {
            Progress::Waiting(acceptor) => acceptor,
            Progress::Done(_) => panic!("a client that read nothing was let in"),
        };
    }
    Ok(client.read(&mut [0]).is_ok())
}

fn seeds() -> Vec<Vec<u8>> {
    let hello = |&way| {
        let ([client, mut server], mut hello) = (pair(), Vec::new());
        Connector::new(&key(), way, "nqn.host", "nqn.disk").unwrap().advance(&client).unwrap();

        // It ends with an error when nothing more has come.
        let _ = server.read_to_end(&mut hello);
        hello
    };
    Identity::ALL.iter().map(hello).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_client_hello_harms_the_server() {
        assert!(seeds().iter().all(|hello| is_answered(hello).unwrap()));
        HARNESS.run_seeded(300);
    }
}
