//! Settings.

use std::ffi::OsString;
use std::ops::Range;
use std::str::FromStr;
use std::{env, fmt};

use crate::{Error, Memory};

/// A smaller ring is faster, but bursts overflow it.
const DEFAULT_RING: usize = 512;
const MAX_RING: usize = 8192;

/// How frames travel between the card and the buffers, best first.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Mode {
    /// AF_XDP; the card reads and writes the buffers itself.
    ZeroCopy,
    /// AF_XDP; the driver runs the filters, and the kernel copies each frame once.
    Native,
    /// AF_XDP on any driver; the network stack runs the filters before anything else.
    Generic,
    /// AF_PACKET. The kernel still gets the frames that filters match, and every frame of the
    /// interface costs a system call.
    Packet,
}

impl Mode {
    const NAMES: [(Self, &str); 4] = [
        (Self::ZeroCopy, "zero-copy"),
        (Self::Native, "native"),
        (Self::Generic, "generic"),
        (Self::Packet, "packet"),
    ];
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::NAMES.iter().find(|(_, name)| *name == text);
        found.map(|(mode, _)| *mode).ok_or_else(|| {
            Error::Invalid(format!("{text:?} is not zero-copy, native, generic or packet"))
        })
    }
}

/// Settings of a [`Domain`](crate::Domain).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DomainOptions {
    /// Use this mode or fail. By default, the best that works.
    pub mode: Option<Mode>,
    /// The memory to register, which other domains may use too. By default the domain maps enough
    /// for `vis` and for the card's stock, in buffers of 2 KiB if the MTU fits one and else 4 KiB.
    pub memory: Option<Memory>,
    /// How many virtual interfaces, with rings of the default size, the default memory is for.
    /// By default, four.
    pub vis: Option<usize>,
    /// The card's queues to claim; frames that arrive on others go to the kernel. By default, all.
    pub queues: Option<Range<u32>>,
}

/// Settings of a [`Vi`](crate::Vi).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ViOptions {
    /// Buffers that the receive ring holds, up to 8,192; 0 for no ring. By default
    /// `LONGBUS_VI_RXQ_SIZE`, or 512.
    pub receive_ring: Option<usize>,
    /// Buffers that the transmit ring holds, up to 8,192; 0 for no ring. By default
    /// `LONGBUS_VI_TXQ_SIZE`, or 512.
    pub transmit_ring: Option<usize>,
    /// The card's queue to send on. By default, the domain's first.
    pub transmit_queue: Option<u32>,
    /// Push a frame as soon as it is staged, if no other is staged or on its way. The first frame
    /// of a burst leaves sooner, for one more system call. Off by default.
    pub push_on_empty: bool,
    /// Refuse to send anything but TCP and UDP. Off by default.
    pub tcp_udp_only: bool,
    /// Check the IPv4, TCP and UDP checksums of received frames. On by default.
    pub check_checksums: bool,
}

impl Default for ViOptions {
    fn default() -> Self {
        Self {
            receive_ring: None,
            transmit_ring: None,
            transmit_queue: None,
            push_on_empty: false,
            tcp_udp_only: false,
            check_checksums: true,
        }
    }
}

impl ViOptions {
    /// The capacities of the receive and transmit rings that these settings and the environment
    /// give.
    pub fn ring_sizes(&self) -> Result<(usize, usize), Error> {
        let size = |argument, variable| ring_size(argument, variable, env::var_os(variable));
        Ok((
            size(self.receive_ring, "LONGBUS_VI_RXQ_SIZE")?,
            size(self.transmit_ring, "LONGBUS_VI_TXQ_SIZE")?,
        ))
    }
}

fn ring_size(
    argument: Option<usize>,
    variable: &str,
    value: Option<OsString>,
) -> Result<usize, Error> {
    let (size, source) = match (argument, value) {
        (Some(size), _) => (Some(size), size.to_string()),
        (None, Some(text)) => {
            (text.to_str().and_then(|text| text.parse().ok()), format!("{variable}={text:?}"))
        }
        (None, None) => return Ok(DEFAULT_RING),
    };
    size.filter(|&size| size <= MAX_RING)
        .ok_or_else(|| Error::Invalid(format!("{source} is not a ring size from 0 to {MAX_RING}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_argument_beats_the_environment_which_beats_the_default() {
        let size = |argument, value: Option<&str>| {
            ring_size(argument, "V", value.map(OsString::from)).map_err(|error| error.to_string())
        };
        assert_eq!(size(None, None), Ok(512));
        assert_eq!(size(None, Some("100")), Ok(100));
        assert_eq!(size(Some(0), Some("junk")), Ok(0));
        assert_eq!(size(Some(8192), None), Ok(8192));
        assert_eq!(size(Some(8193), None).unwrap_err(), "8193 is not a ring size from 0 to 8192");
        assert!(size(None, Some("-1")).unwrap_err().starts_with("V=\"-1\" is not"));
    }

    #[test]
    fn modes_parse_from_their_names() {
        for (mode, name) in Mode::NAMES {
            assert_eq!((name.parse::<Mode>().unwrap(), mode.to_string().as_str()), (mode, name));
        }
    }
}
