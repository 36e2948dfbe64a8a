//! Capture files in the classic pcap format.

use std::fs::File;
use std::io::{BufWriter, ErrorKind, Read};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Error, Result, anyhow, ensure};
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapReadError, PcapReader, PcapWriter};
use pcap_file::{DataLink, Endianness};

const MAX_FRAME_BYTES: u32 = 262_144;
const CANNOT_WRITE: &str = "cannot write the capture";

/// Writes frames to a file, or nowhere.
pub(super) struct Writer(Option<PcapWriter<BufWriter<File>>>);

impl Writer {
    pub(super) fn create(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self(None)) };
        let file = File::create(path).with_context(|| format!("cannot create {path:?}"))?;
        let header = PcapHeader {
            snaplen: MAX_FRAME_BYTES,
            endianness: Endianness::Little,
            ..PcapHeader::default()
        };
        let file = BufWriter::with_capacity(1 << 18, file);
        let mut writer = Self(Some(PcapWriter::with_header(file, header).context(CANNOT_WRITE)?));
        // A full disk is reported before any frame is taken.
        writer.flush()?;
        Ok(writer)
    }

    /// Adds a frame, stamped with the present time.
    pub(super) fn write(&mut self, frame: &[u8]) -> Result<()> {
        let Some(file) = &mut self.0 else { return Ok(()) };
        let now = SystemTime::UNIX_EPOCH.elapsed()?;
        let packet = PcapPacket::new(now, frame.len().try_into()?, frame)?;
        file.write_packet(&packet).map(drop).context(CANNOT_WRITE)
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.0.as_mut().map_or(Ok(()), PcapWriter::flush).context(CANNOT_WRITE)
    }
}

/// Reads the frames of a capture.
pub(super) struct Reader<R: Read = File>(PcapReader<R>);

impl Reader {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let open = || Self::new(File::open(path)?);
        open().with_context(|| format!("cannot read {path:?}"))
    }
}

impl<R: Read> Reader<R> {
    fn new(file: R) -> Result<Self> {
        let reader = PcapReader::new(file).map_err(explain)?;
        let link = reader.header().datalink;
        ensure!(link == DataLink::ETHERNET, "its link type is {}, not Ethernet", u32::from(link));
        Ok(Self(reader))
    }

    /// Reads the next frame, or returns false at the end.
    pub(super) fn read(&mut self, frame: &mut Vec<u8>) -> Result<bool> {
        // A raw packet, since an odd time or snapshot length does no harm to a frame.
        let Some(packet) = self.0.next_raw_packet() else { return Ok(false) };
        let packet = packet.map_err(explain)?;
        let stored = packet.incl_len;
        let original = packet.orig_len;
        ensure!(stored <= MAX_FRAME_BYTES, "the capture has a frame of {stored} bytes");
        ensure!(stored >= original, "the capture has only {stored} of a frame's {original} bytes");
        frame.clear();
        frame.extend_from_slice(&packet.data);
        Ok(true)
    }
}

fn explain(error: PcapReadError) -> Error {
    match error {
        PcapReadError::Io(cause) if cause.kind() == ErrorKind::UnexpectedEof => {
            anyhow!("the capture is cut short, or a frame's length in it is damaged")
        }
        PcapReadError::Io(cause) => cause.into(),
        // Of raw packets, only the file's magic number is validated.
        PcapReadError::Validation(_) => anyhow!("it is not in the classic pcap format"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames(words: [u32; 10], order: fn(u32) -> [u8; 4]) -> Result<Vec<Vec<u8>>, String> {
        let file = [words.map(order).as_flattened(), b"abc"].concat();
        let read = || -> Result<_> {
            let mut reader = Reader::new(&file[..])?;
            let mut frame = vec![];
            let mut all = vec![];
            while reader.read(&mut frame)? {
                all.push(frame.clone());
            }
            Ok(all)
        };
        read().map_err(|error| error.to_string())
    }

    #[test]
    fn a_frame_longer_than_any_is_refused() {
        let words = [0xa1b2_c3d4, 0, 0, 0, 0, 1, 0, 0, 262_145, 0].map(u32::to_le_bytes);
        let file = [words.as_flattened(), &vec![0; 262_145]].concat();
        let error = Reader::new(&file[..]).unwrap().read(&mut Vec::new()).unwrap_err();
        assert_eq!(error.to_string(), "the capture has a frame of 262145 bytes");
    }

    #[test]
    fn a_capture_is_version_2_4_of_ethernet_and_a_full_disk_is_named_at_once() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut writer = Writer::create(Some(file.path())).unwrap();
        writer.write(b"abc").unwrap();
        writer.flush().unwrap();
        let bytes = std::fs::read(file.path()).unwrap();
        let header = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 262_144, 1].map(u32::to_le_bytes);
        assert_eq!(&bytes[..24], header.as_flattened());
        assert_eq!(&bytes[32..], b"\x03\0\0\0\x03\0\0\0abc");
        let error = Writer::create(Some(Path::new("/dev/full"))).err().unwrap();
        assert!(format!("{error:#}").contains("No space left"), "{error:#}");
    }

    #[test]
    fn both_byte_orders_are_read_and_damage_is_named() {
        let good = [0xa1b2_3c4d, 0, 0, 0, 65535, 1, 0, 0, 3, 3];
        for order in [u32::to_le_bytes, u32::to_be_bytes] {
            assert_eq!(frames(good, order), Ok(vec![b"abc".to_vec()]));
            for (at, value, message) in [
                (0, 0x0a0d_0d0a, "not in the classic"),
                (5, 113, "link type is 113"),
                (8, u32::MAX, "length in it is damaged"),
                (8, 4, "cut short"),
                (9, 60, "only 3 of"),
            ] {
                let mut words = good;
                words[at] = value;
                assert!(frames(words, order).unwrap_err().contains(message), "{message}");
            }
        }
    }
}
