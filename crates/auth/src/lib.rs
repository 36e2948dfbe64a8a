//! Who may connect over NVMe over Fabrics: [`dhchap`] authentication, [`tls`] 1.3 with pre-shared
//! keys, and the [`Key`]s of both. The cryptography is the system's OpenSSL, 3.0 or later.
//!
//! Every type may move between threads. A step of either handshake can take milliseconds of CPU,
//! so keep it off threads that serve I/O.
//!
//! ```
//! use longbus_auth::Hash;
//! use longbus_auth::dhchap::{Credentials, Initiator, Key, Policy, Responder};
//!
//! let shared = Credentials::new("nqn.host", "nqn.disk", Key::generate(Hash::Sha256)?, None);
//! let (mut host, negotiate) = Initiator::start(shared.clone(), Policy::default(), 1);
//! let mut controller = Responder::default();
//! let mut next = Some(negotiate);
//! while let Some(message) = next {
//!     controller.handle_message(&shared, &Policy::default(), &message);
//!     next = controller.poll_message().and_then(|answer| host.handle_message(&answer));
//! }
//! assert_eq!((host.outcome(), controller.outcome()), (Some(Ok(())), Some(Ok(()))));
//! # Ok::<(), longbus_auth::KeyError>(())
//! ```

pub mod dhchap;
mod group;
mod hash;
mod key;
pub mod tls;

pub use hash::Hash;
pub use key::{Key, KeyError};

/// Reads hexadecimal test vectors.
#[cfg(test)]
fn unhex(text: &str) -> Vec<u8> {
    let digits: Vec<_> = text.chars().filter_map(|digit| digit.to_digit(16)).collect();
    digits.chunks(2).map(|pair| u8::try_from(pair[0] << 4 | pair[1]).unwrap()).collect()
}
