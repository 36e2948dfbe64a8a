//! Handshakes and records over a socket pair.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use longbus_auth::Hash;
use longbus_auth::tls::{Acceptor, Connector, Identity, Key, Progress, Session};

type End = (Session, UnixStream);

fn pair() -> (UnixStream, UnixStream) {
    let (near, far) = UnixStream::pair().unwrap();
    near.set_nonblocking(true).and(far.set_nonblocking(true)).unwrap();
    (near, far)
}

fn connect(key: &Key, way: Identity, known: &[Key]) -> io::Result<(End, End)> {
    let (near, far) = pair();
    let keys = |_: &str, _: &str| known.to_vec();
    let client = Connector::new(key, way, "nqn.host", "nqn.disk")?;
    let Progress::Waiting(server) = Acceptor::default().advance(&far, keys)? else { panic!() };
    let Progress::Waiting(client) = client.advance(&near)? else { panic!() };
    let Progress::Waiting(server) = server.advance(&far, keys)? else { panic!() };
    let Progress::Done(client) = client.advance(&near)? else { panic!() };
    let Progress::Done((server, peer)) = server.advance(&far, keys)? else { panic!() };
    assert_eq!((&*peer.host_nqn, &*peer.subsystem_nqn, &peer.key), ("nqn.host", "nqn.disk", key));
    Ok(((client, near), (server, far)))
}

#[test]
fn every_identity_and_suite_finds_its_key_among_others_and_no_other_key_fits() {
    for hash in [Hash::Sha256, Hash::Sha384] {
        let keys = [hash; 2].map(|hash| Key::generate(hash).unwrap());
        for &way in Identity::ALL {
            connect(&keys[1], way, &keys).unwrap();
            let refusal = |known| connect(&keys[1], way, known).err().unwrap().to_string();
            assert_eq!(
                refusal(&keys[..1]),
                r#"the TLS key of host "nqn.host" for "nqn.disk" is wrong"#
            );
            assert!(refusal(&[]).starts_with("there is no TLS key"));
        }
    }
}

#[test]
fn a_long_stream_crosses_a_full_socket_intact() {
    let key = Key::generate(Hash::Sha256).unwrap();
    let ((mut client, near), (mut server, far)) =
        connect(&key, Identity::V1, std::slice::from_ref(&key)).unwrap();
    let mut random = fastrand::Rng::with_seed(6);
    let sent: Vec<_> = (0..=250).cycle().take(3 << 20).collect();
    let (mut unsent, mut received, mut blocked) = (&sent[..], Vec::new(), false);
    while received.len() < sent.len() {
        let fill = |record: &mut [u8]| {
            let len = random.usize(1..2 * record.len()).min(record.len());
            unsent.read(&mut record[..len]).unwrap()
        };
        client.send(&near, fill).unwrap();
        blocked |= client.has_unsent();
        let mut buffer = vec![0; random.usize(32 << 10..400 << 10)];
        let len = server.receive(&far, &mut buffer).unwrap().len;
        received.extend_from_slice(&buffer[..len]);
    }
    assert!(blocked && received == sent);

    (&near).write_all(&[&[23, 3, 3, 0, 40][..], &[0; 40]].concat()).unwrap();
    let error = server.receive(&far, &mut vec![0; 32 << 10]).unwrap_err();
    assert!(error.to_string().contains("bad record mac"), "{error}");
}

#[test]
fn what_is_not_a_handshake_is_refused_at_once() {
    let endless =
        [&[22, 3, 1, 0x30, 0, 1, 1, 0, 0][..], &[0; 0x2ffc], &[22, 3, 1, 0x30, 0]].concat();
    for (bytes, expected) in [
        (&[0, 0, 128, 0, 128, 0, 0, 0][..], "needs TLS"),
        (&[22, 3, 1, 0, 4, 1, 0, 0, 0], "no TLS 1.3 pre-shared key"),
        (&endless, "longer than 16 KiB"),
    ] {
        let (mut near, far) = pair();
        near.write_all(bytes).unwrap();
        let error = Acceptor::default().advance(&far, |_, _| Vec::new()).err().unwrap();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
