//! Lengths, padding and digests, which are the same in both directions.

use crc_fast::{CrcAlgorithm, Digest};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{CommonHeader, Fatal, Initialize, Terminate, flag, kind};

/// The length of either digest.
pub const DIGEST_BYTES: usize = 4;
/// The most of an offending header that a termination request carries.
const MAX_QUOTED_BYTES: usize = 128;

/// The CRC32C of `bytes`, as it travels.
#[inline]
pub fn digest(bytes: &[u8]) -> [u8; DIGEST_BYTES] {
    crc_fast::crc32_iscsi(bytes).to_le_bytes()
}

/// The [`digest`] of all the pieces, one after another.
pub fn digest_pieces<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> [u8; DIGEST_BYTES] {
    let mut sum = Digest::new(CrcAlgorithm::Crc32Iscsi);
    pieces.into_iter().for_each(|piece| sum.update(piece));
    let [a, b, c, d, ..] = sum.finalize().to_le_bytes();
    [a, b, c, d]
}

/// What ICReq and ICResp agreed on. The default is right for those two themselves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Framing {
    digests: u8,
    peer_pda: u8,
}

/// Where the parts of a PDU are. It ends after the data and its digest, if it has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shape {
    /// The header with its digest.
    pub header_bytes: usize,
    /// Where the data starts, after any padding. Without data, the end of the PDU.
    pub data_offset: usize,
    /// The data without its digest.
    pub data_bytes: u32,
    /// The data's digest: [`DIGEST_BYTES`] or zero.
    pub trailer_bytes: usize,
}

impl Framing {
    /// Takes the digests and alignment from the peer's ICReq or ICResp.
    pub fn negotiate(peer: &Initialize) -> Result<Self, Fatal> {
        if peer.pfv != 0 {
            return Err(Fatal::Unsupported(8));
        }
        if peer.pda > 31 {
            return Err(Fatal::InvalidField(10));
        }
        let digests = peer.dgst & (flag::HEADER_DIGEST | flag::DATA_DIGEST);
        Ok(Self { digests, peer_pda: peer.pda })
    }

    /// The digests in use, as in [`Initialize::dgst`].
    pub fn digests(self) -> u8 {
        self.digests
    }

    /// The alignment that the peer asked for, as in [`Initialize::pda`].
    pub fn peer_pda(self) -> u8 {
        self.peer_pda
    }

    /// Whether data has digests.
    #[inline]
    pub fn data_digest(self) -> bool {
        self.digests & flag::DATA_DIGEST != 0
    }

    /// The length of the header that `common` starts, with its digest.
    #[inline]
    pub fn header_bytes(self, common: &CommonHeader) -> Result<usize, Fatal> {
        let hlen = match common.pdu_type {
            kind::CAPSULE_CMD => 72,
            kind::IC_REQ | kind::IC_RESP => 128,
            kind::H2C_TERM_REQ..=kind::C2H_DATA | kind::R2T => 24,
            _ => return Err(Fatal::InvalidField(0)),
        };
        let digest = self.digests_for(common.pdu_type) & flag::HEADER_DIGEST;
        if common.flags & flag::HEADER_DIGEST != digest {
            return Err(Fatal::InvalidField(1));
        }
        if common.hlen != hlen {
            return Err(Fatal::InvalidField(2));
        }
        Ok(usize::from(hlen) + usize::from(digest) * DIGEST_BYTES)
    }

    /// Checks a header's digest and lengths. `header` is all the
    /// [`header_bytes`](Self::header_bytes) that `common` starts.
    #[inline]
    pub fn shape(self, common: &CommonHeader, header: &[u8]) -> Result<Shape, Fatal> {
        let digests = self.digests_for(common.pdu_type);
        if digests & flag::HEADER_DIGEST != 0 {
            let (covered, &received) = header.split_last_chunk().ok_or(Fatal::InvalidField(2))?;
            if digest(covered) != received {
                return Err(Fatal::HeaderDigest(u32::from_le_bytes(received)));
            }
        }
        let (header_bytes, plen) = (header.len(), common.plen.get() as usize);
        let mut shape =
            Shape { header_bytes, data_offset: header_bytes, data_bytes: 0, trailer_bytes: 0 };
        match common.pdu_type {
            kind::CAPSULE_CMD if plen == header_bytes => return Ok(shape),
            kind::CAPSULE_CMD | kind::H2C_DATA | kind::C2H_DATA if plen > header_bytes => {
                if common.flags & flag::DATA_DIGEST != digests & flag::DATA_DIGEST {
                    return Err(Fatal::InvalidField(1));
                }
                shape.data_offset = common.pdo.into();
                if shape.data_offset < header_bytes || !common.pdo.is_multiple_of(4) {
                    return Err(Fatal::InvalidField(3));
                }
                shape.trailer_bytes = usize::from(self.data_digest()) * DIGEST_BYTES;
            }
            kind::H2C_TERM_REQ | kind::C2H_TERM_REQ if plen <= 24 + MAX_QUOTED_BYTES => {}
            kind::IC_REQ | kind::IC_RESP | kind::CAPSULE_RESP | kind::R2T
                if plen == header_bytes => {}
            _ => return Err(Fatal::InvalidField(4)),
        }
        shape.data_bytes = plen
            .checked_sub(shape.data_offset + shape.trailer_bytes)
            .and_then(|len| u32::try_from(len).ok())
            .filter(|&len| len > 0 || shape.trailer_bytes == 0)
            .ok_or(Fatal::InvalidField(4))?;
        Ok(shape)
    }

    /// Appends a PDU up to where its `data_bytes` of data start. The caller adds those and, if
    /// there are any and [`data_digest`](Self::data_digest) is on, their [`digest`].
    ///
    /// `specific` is the part of the header that follows the common one. Panics if the PDU's
    /// length does not fit its field.
    #[inline(always)]
    pub fn put<H: IntoBytes + Immutable>(
        self,
        out: &mut Vec<u8>,
        pdu_type: u8,
        flags: u8,
        specific: &H,
        data_bytes: u32,
    ) {
        let hlen = u8::try_from(8 + size_of::<H>()).expect("a PDU header is at most 128 bytes");
        let pdo = if data_bytes > 0 && pdu_type > kind::C2H_TERM_REQ { hlen } else { 0 };
        let plen = data_bytes.checked_add(hlen.into()).expect("a PDU is under 4 GiB").into();
        let mut header = [0; 128];
        header[..8].copy_from_slice(CommonHeader { pdu_type, flags, hlen, pdo, plen }.as_bytes());
        header[8..hlen.into()].copy_from_slice(specific.as_bytes());
        out.extend_from_slice(&header[..hlen.into()]);
        if self.digests | self.peer_pda != 0 {
            self.seal(out, hlen.into());
        }
    }

    /// Adds digests and padding to the bare header that is the last `hlen` bytes of `out`.
    fn seal(self, out: &mut Vec<u8>, hlen: usize) {
        let start = out.len() - hlen;
        let (common, _) = CommonHeader::mut_from_prefix(&mut out[start..]).expect("it is whole");
        let digests = self.digests_for(common.pdu_type);
        let (mut end, mut trailer) = (common.hlen + (digests & flag::HEADER_DIGEST) * 4, 0);
        common.flags |= digests & flag::HEADER_DIGEST;
        if common.pdo != 0 {
            if self.peer_pda != 0 {
                end = end.next_multiple_of((self.peer_pda + 1) * 4);
            }
            common.pdo = end;
            common.flags |= digests & flag::DATA_DIGEST;
            trailer = u32::from(self.data_digest()) * 4;
        }
        let plen = common.plen.get().checked_add(u32::from(end - common.hlen) + trailer);
        common.plen.set(plen.expect("a PDU is under 4 GiB"));
        if digests & flag::HEADER_DIGEST != 0 {
            let sum = digest(&out[start..]);
            out.extend_from_slice(&sum);
        }
        out.resize(start + usize::from(end), 0);
    }

    /// Appends a termination request of either `pdu_type`, which quotes the `offending` header.
    pub fn put_termination(out: &mut Vec<u8>, pdu_type: u8, fatal: Fatal, offending: &[u8]) {
        let quoted = &offending[..offending.len().min(MAX_QUOTED_BYTES)];
        let len = u32::try_from(quoted.len()).unwrap_or_default();
        Self::default().put(out, pdu_type, 0, &Terminate::from(fatal), len);
        out.extend_from_slice(quoted);
    }

    /// PDUs that start or end a connection never have digests.
    #[inline]
    fn digests_for(self, pdu_type: u8) -> u8 {
        if pdu_type > kind::C2H_TERM_REQ { self.digests } else { 0 }
    }
}
