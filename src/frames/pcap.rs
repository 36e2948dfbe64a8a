//! Capture files in the classic pcap format.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

const MAGIC_MICROSECONDS: u32 = 0xa1b2_c3d4;
const MAGIC_NANOSECONDS: u32 = 0xa1b2_3c4d;
const LINK_ETHERNET: u32 = 1;
const MAX_FRAME_BYTES: u32 = 262_144;
const CANNOT_WRITE: &str = "cannot write the capture";

/// Writes frames to a file, or nowhere.
pub(super) struct Writer(Option<BufWriter<File>>);

impl Writer {
    pub(super) fn create(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self(None)) };
        let mut file = File::create(path).with_context(|| format!("cannot create {path:?}"))?;
        // Version 2.4, then two reserved words.
        let header = [MAGIC_MICROSECONDS, 2 | 4 << 16, 0, 0, MAX_FRAME_BYTES, LINK_ETHERNET];
        file.write_all(header.map(u32::to_le_bytes).as_flattened()).context(CANNOT_WRITE)?;
        Ok(Self(Some(BufWriter::with_capacity(1 << 18, file))))
    }

    /// Adds a frame, stamped with the present time.
    pub(super) fn write(&mut self, frame: &[u8]) -> Result<()> {
        let Some(file) = &mut self.0 else { return Ok(()) };
        let now = SystemTime::UNIX_EPOCH.elapsed()?;
        let len = frame.len().try_into()?;
        let header = [now.as_secs().try_into()?, now.subsec_micros(), len, len];
        file.write_all(header.map(u32::to_le_bytes).as_flattened())
            .and_then(|()| file.write_all(frame))
            .context(CANNOT_WRITE)
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.0.as_mut().map_or(Ok(()), Write::flush).context(CANNOT_WRITE)
    }
}

/// Reads the frames of a capture.
pub struct Reader<R = BufReader<File>> {
    file: R,
    swapped: bool,
}

impl Reader {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let open = || Self::new(BufReader::new(File::open(path)?));
        open().with_context(|| format!("cannot read {path:?}"))
    }
}

impl<R: BufRead> Reader<R> {
    pub fn new(file: R) -> Result<Self> {
        let mut reader = Self { file, swapped: false };
        let [mut magic, .., mut link] = reader.words::<6>()?;
        let known = |magic| matches!(magic, MAGIC_MICROSECONDS | MAGIC_NANOSECONDS);
        if !known(magic) {
            magic = magic.swap_bytes();
            link = link.swap_bytes();
            reader.swapped = true;
        }
        ensure!(known(magic), "it is not in the classic pcap format");
        ensure!(link == LINK_ETHERNET, "its link type is {link}, not Ethernet");
        Ok(reader)
    }

    /// Reads the next frame, or returns false at the end.
    pub fn read(&mut self, frame: &mut Vec<u8>) -> Result<bool> {
        if self.file.fill_buf()?.is_empty() {
            return Ok(false);
        }
        let [_, _, stored, original] = self.words()?;
        ensure!(stored <= MAX_FRAME_BYTES, "the capture has a frame of {stored} bytes");
        ensure!(stored >= original, "the capture has only {stored} of a frame's {original} bytes");
        frame.resize(stored as usize, 0);
        self.fill(frame).map(|()| true)
    }

    fn words<const N: usize>(&mut self) -> Result<[u32; N]> {
        let mut words = [[0; 4]; N];
        self.fill(words.as_flattened_mut())?;
        Ok(words.map(if self.swapped { u32::from_be_bytes } else { u32::from_le_bytes }))
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        Read::read_exact(&mut self.file, bytes).context("the capture is cut short")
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
    fn both_byte_orders_are_read_and_damage_is_named() {
        let good = [0xa1b2_3c4d, 0, 0, 0, 65535, 1, 0, 0, 3, 3];
        for order in [u32::to_le_bytes, u32::to_be_bytes] {
            assert_eq!(frames(good, order), Ok(vec![b"abc".to_vec()]));
            for (at, value, message) in [
                (0, 0x0a0d_0d0a, "not in the classic"),
                (5, 113, "link type is 113"),
                (8, u32::MAX, "a frame of 4294967295 bytes"),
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
