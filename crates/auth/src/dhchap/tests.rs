//! The messages below were captured between the host and the target of Linux 6.12.

use super::message::Reader;
use super::responder::State;
use super::*;
use crate::unhex;

const HOST: &str = "nqn.2014-08.org.nvmexpress:uuid:00000000-0000-4000-8000-000000000002";
const SUBSYSTEM: &str = "nqn.2026-01.org.example:auth";
const HOST_KEY: &str = "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:";
const CONTROLLER_KEY: &str = "DHHC-1:00:ICEiIyQlJicoKSorLC0uLzAxMjM0NTY3ODk6Ozw9Pj/jBqb2:";

const NEGOTIATE: &str = "0000000000000001 01000306
    010203000000000000000000000000000000000000000000000000000000
    000102030405000000000000000000000000000000000000000000000000";
const CHALLENGE: &str = "0101000000002000010000006541d52a
    309a77565784f060a905b89aaea4d314ec63fadd10e0d409854e65ab52a4bab4";
const REPLY: &str = "010200000000200000000000466cf331
    bfc731238a5f7cf528b67206df87641e91e673207b0de2eba8531169407d1f6d
    0000000000000000000000000000000000000000000000000000000000000000";
const SUCCESS1: &str = "01030000000020000000000000000000";
/// The host answers this one with the controller's key.
const SECOND_CHALLENGE: &str = "0101000000002000010000006841d52a
    d9329868bfa265f4e0d9fd83cf29da24b0dde7af1a0f5b92027cf6cd645e9dd6";
const WRONG_REPLY: &str = "010200000000200000000000496cf331
    2c8370270587ec32abe1421e02efa0a04c64abd3d90889e5b37b46e4b961deba
    0000000000000000000000000000000000000000000000000000000000000000";
const FAILURE1: &str = "00f1000000000101";

fn credentials(host_key: &str, controller_key: Option<&str>) -> Credentials {
    let key = |text: &str| text.parse::<crate::Key>().unwrap().into_dhchap().unwrap();
    Credentials::new(HOST, SUBSYSTEM, key(host_key), controller_key.map(key))
}

fn only(hash: Hash, group: Group) -> Policy {
    Policy { hashes: vec![hash], groups: vec![group] }
}

/// A controller that has sent a captured challenge.
fn having_sent(challenge: &str) -> Responder {
    let bytes = unhex(challenge);
    let body = Reader::open(&bytes).unwrap().2;
    let (hash, group, challenge, _) = body.challenge(&Policy::default()).unwrap();
    assert_eq!(message::challenge(0, hash, group, &challenge, &[]), bytes);
    let state = State::AwaitingReply { hash, group, challenge, own: Default::default() };
    Responder { state, ..Responder::default() }
}

type Outcome = Option<Result<(), Failure>>;

/// Runs an exchange in which `meddle` sees each message, and returns how each side ended.
fn exchange(
    host: (Credentials, Policy),
    (known, policy): (Credentials, Policy),
    mut meddle: impl FnMut(&mut Vec<u8>),
) -> (Outcome, Outcome) {
    let (mut host, negotiate) = Initiator::start(host.0, host.1, 7);
    let (mut controller, mut next) = (Responder::default(), Some(negotiate));
    while let Some(mut message) = next {
        meddle(&mut message);
        controller.handle_message(&known, &policy, &message);
        next = controller.poll_message().and_then(|mut answer| {
            meddle(&mut answer);
            host.handle_message(&answer)
        });
    }
    (host.outcome(), controller.outcome())
}

#[test]
fn the_host_says_what_linux_said() {
    let (mut host, negotiate) = Initiator::start(credentials(HOST_KEY, None), Policy::default(), 0);
    assert_eq!(negotiate, unhex(NEGOTIATE));
    let mut expected = unhex(REPLY);
    // Linux numbers a challenge that it does not make.
    expected[12..16].fill(0);
    assert_eq!(host.handle_message(&unhex(CHALLENGE)), Some(expected));
    assert_eq!((host.handle_message(&unhex(SUCCESS1)), host.outcome()), (None, Some(Ok(()))));
}

#[test]
fn the_controller_says_what_linux_said() {
    for (challenge, reply, answer, outcome) in [
        (CHALLENGE, REPLY, SUCCESS1, Ok(())),
        (SECOND_CHALLENGE, WRONG_REPLY, FAILURE1, Err(Failure::HostKey)),
        (SECOND_CHALLENGE, REPLY, FAILURE1, Err(Failure::HostKey)),
    ] {
        let mut controller = having_sent(challenge);
        controller.handle_message(&credentials(HOST_KEY, None), &Policy::default(), &unhex(reply));
        assert_eq!(controller.poll_message(), Some(unhex(answer)));
        assert_eq!(controller.outcome(), Some(outcome));
    }
}

#[test]
fn every_hash_and_group_works_both_ways() {
    let both = credentials(HOST_KEY, Some(CONTROLLER_KEY));
    for (&group, &hash) in Group::ALL.iter().zip(Hash::ALL.iter().cycle()) {
        let mut longest = 0;
        let measure = |message: &mut Vec<u8>| longest = longest.max(message.len());
        let ended =
            exchange((both.clone(), only(hash, group)), (both.clone(), Policy::default()), measure);
        assert_eq!(ended, (Some(Ok(())), Some(Ok(()))), "{hash} {group}");
        assert_eq!(longest, 16 + 2 * usize::from(hash.len()) + usize::from(group.len()));
    }
}

#[test]
fn each_side_learns_why_it_failed() {
    use Failure::{ControllerKey, HostKey, NoControllerKey, Refused};
    let quick = only(Hash::Sha256, Group::Null);
    let side = |host, controller| (credentials(host, controller), quick.clone());
    let one_way = |policy| (credentials(HOST_KEY, None), policy);
    let both = side(HOST_KEY, Some(CONTROLLER_KEY));
    for (host, controller, expected) in [
        (side(CONTROLLER_KEY, None), both.clone(), (Refused, HostKey)),
        (side(HOST_KEY, Some(HOST_KEY)), both.clone(), (ControllerKey, Refused)),
        (both.clone(), side(HOST_KEY, None), (Refused, NoControllerKey)),
        (one_way(only(Hash::Sha512, Group::Null)), both.clone(), (Failure::Hash, Failure::Hash)),
        (one_way(only(Hash::Sha256, Group::Ffdhe2048)), both, (Failure::Group, Failure::Group)),
    ] {
        assert_eq!(
            exchange(host, controller, |_| {}),
            (Some(Err(expected.0)), Some(Err(expected.1)))
        );
    }
}

#[test]
fn skipping_a_step_authenticates_nobody() {
    let (known, policy) = (credentials(HOST_KEY, Some(CONTROLLER_KEY)), Policy::default());
    for mut controller in [Responder::default(), having_sent(CHALLENGE)] {
        controller.handle_message(&known, &policy, &message::success2(0));
        controller.handle_message(&known, &policy, &unhex(REPLY));
        assert_eq!(controller.outcome(), Some(Err(Failure::Sequence)));
    }
    let (mut host, _) = Initiator::start(known, policy, 0);
    host.handle_message(&unhex(CHALLENGE));
    host.handle_message(&unhex(SUCCESS1));
    assert_eq!(host.outcome(), Some(Err(Failure::ControllerKey)));
}

#[test]
fn concatenation_is_refused_by_name() {
    let (mut controller, mut negotiate) = (Responder::default(), unhex(NEGOTIATE));
    negotiate[6] = 2;
    controller.handle_message(&credentials(HOST_KEY, None), &Policy::default(), &negotiate);
    assert_eq!(controller.poll_message(), Some(unhex("00f1000000000103")));
}

#[test]
fn damaged_messages_never_admit_a_wrong_key() {
    let mut random = fastrand::Rng::with_seed(6);
    let policy = only(Hash::Sha256, Group::Null);
    for _ in 0..2000 {
        let host = (credentials(CONTROLLER_KEY, Some(HOST_KEY)), policy.clone());
        let controller = (credentials(HOST_KEY, Some(CONTROLLER_KEY)), policy.clone());
        let ended = exchange(host, controller, |message| {
            let at = random.usize(..message.len().min(16));
            match random.u8(..6) {
                0 => message.truncate(random.usize(..message.len())),
                1 => message[at] = random.u8(..),
                2 => message[at] = random.u8(..5),
                _ => {}
            }
        });
        assert!(ended.0 != Some(Ok(())) && ended.1 != Some(Ok(())));
    }
}
