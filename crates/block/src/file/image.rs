//! Disk images that are more than the disk's bytes.

/// How much of each end of a file is looked at.
pub(super) const PROBE_BYTES: u64 = 512;

/// A format's name, and the bytes that it has at an offset. The first match counts.
const SIGNATURES: [(&str, usize, &[u8]); 9] = [
    ("qcow", 0, b"QFI\xfb\0\0\0\x01"),
    ("qcow2", 0, b"QFI\xfb"),
    ("QED", 0, b"QED\0"),
    ("VMDK", 0, b"KDMV"),
    ("VMDK", 0, b"COWD"),
    ("VMDK", 0, b"# Disk DescriptorFile"),
    ("VDI", 64, b"\x7f\x10\xda\xbe"),
    ("VHD", 0, VHD_COOKIE),
    ("VHDX", 0, b"vhdxfile"),
];
const VHD_COOKIE: &[u8] = b"conectix";

/// The format of a file with these first and last [`PROBE_BYTES`].
pub(super) fn format_of(head: &[u8], tail: &[u8]) -> Option<&'static str> {
    let has = |at: usize, magic| head.get(at..).is_some_and(|rest| rest.starts_with(magic));
    let by_header = SIGNATURES.iter().find(|(_, at, magic)| has(*at, *magic));
    // A VHD of fixed size has only a footer.
    by_header.map(|(name, ..)| *name).or_else(|| tail.starts_with(VHD_COOKIE).then_some("VHD"))
}
