//! Making frames of bursts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use longbus_roce::Burst;
use longbus_roce::packet::UDP_PORT;
use longbus_vi::{Buffer, IpFields, Mac, Refusal, UdpHeaders, Vi};

use super::neighbours::{Neighbours, View};

const ETHERNET_BYTES: usize = 14;
/// Frames that the kernel does not take are offered again within these times.
const FIRST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Frames that the kernel has not taken.
#[derive(Clone, Copy)]
struct Backlog {
    buffers: usize,
    /// When their number last changed.
    since: Instant,
    retry_at: Instant,
}

pub struct Sender {
    pub free: Vec<Buffer>,
    pub hops: View,
    mac: Mac,
    buffer_bytes: usize,
    /// Zero without a transmit ring.
    max_frame_bytes: usize,
    /// Where a frame of several buffers is put together, and then cut up.
    whole: Vec<u8>,
    pieces: Vec<Buffer>,
    backlog: Option<Backlog>,
}

impl Sender {
    pub fn new(free: Vec<Buffer>, neighbours: &Arc<Neighbours>, vi: &Vi) -> Self {
        let domain = vi.domain();
        let pieces = vi.max_frame_buffers().min(free.len());
        let buffer_bytes = domain.memory().buffer_bytes();
        let max_frame_bytes = (ETHERNET_BYTES + domain.mtu()).min(pieces * buffer_bytes);
        Self {
            free,
            hops: View::new(neighbours),
            mac: domain.mac(),
            buffer_bytes,
            max_frame_bytes,
            whole: Vec::with_capacity(max_frame_bytes),
            pieces: Vec::with_capacity(pieces),
            backlog: None,
        }
    }

    /// The headers of a burst's frames, if it can be sent as frames.
    #[inline]
    pub fn plan(&self, Burst { route, packet_len, .. }: &Burst<'_>) -> Option<UdpHeaders> {
        let to = (self.hops.next_hop(route.destination)?, (route.destination, UDP_PORT).into());
        let headers = UdpHeaders::new((self.mac, (route.source, UDP_PORT).into()), to).ok()?;
        (headers.bytes() + packet_len <= self.max_frame_bytes).then_some(headers)
    }

    /// Stages bursts until one has no plan, or too few buffers. Returns how many that was, and
    /// whether it was for want of buffers.
    #[inline]
    pub fn stage<'a>(
        &mut self,
        vi: &mut Vi,
        bursts: impl Iterator<Item = Burst<'a>>,
        errors: &mut u64,
    ) -> (usize, bool) {
        let mut staged = 0;
        for burst in bursts {
            let Some(headers) = self.plan(&burst) else { break };
            let packets = burst.bytes.chunks(burst.packet_len);
            let pieces = (headers.bytes() + burst.packet_len).div_ceil(self.buffer_bytes);
            if packets.len() * pieces > self.free.len() {
                return (staged, true);
            }
            let mut ip = IpFields::default();
            ip.traffic_class = burst.route.traffic_class;
            if burst.route.hop_limit != 0 {
                ip.hop_limit = burst.route.hop_limit;
            }
            for packet in packets {
                *errors += u64::from(self.stage_frame(vi, &headers.with_ip(ip), packet).is_err());
                ip.identification += 1;
            }
            staged += 1;
        }
        (staged, false)
    }

    #[inline]
    fn stage_frame(
        &mut self,
        vi: &mut Vi,
        headers: &UdpHeaders,
        packet: &[u8],
    ) -> Result<(), Refusal> {
        let fill = |frame: &mut [u8]| {
            frame[headers.bytes()..].copy_from_slice(packet);
            headers.write(frame);
        };
        let len = headers.bytes() + packet.len();
        let count = len.div_ceil(self.buffer_bytes);
        self.pieces.extend(self.free.drain(self.free.len() - count..));
        if let [buffer] = &mut self.pieces[..] {
            buffer.set_range(0..len);
            fill(buffer);
        } else {
            self.whole.resize(len, 0);
            fill(&mut self.whole);
            let parts = self.whole.chunks(self.buffer_bytes);
            self.pieces.iter_mut().zip(parts).for_each(|(buffer, part)| buffer.assign(part));
        }
        vi.transmitv_init(&mut self.pieces).inspect_err(|_| self.free.append(&mut self.pieces))
    }

    /// Decides when to poll again: ever later while the kernel takes nothing.
    #[inline]
    pub fn note_backlog(&mut self, vi: &mut Vi) {
        let buffers = vi.transmit_backlog();
        self.backlog = (buffers > 0).then(|| {
            let now = Instant::now();
            let since =
                self.backlog.filter(|old| old.buffers == buffers).map_or(now, |old| old.since);
            Backlog {
                buffers,
                since,
                retry_at: now + (now - since).clamp(FIRST_PAUSE, LONGEST_PAUSE),
            }
        });
    }

    #[inline]
    pub fn retry_at(&self) -> Option<Instant> {
        self.backlog.map(|backlog| backlog.retry_at)
    }
}
