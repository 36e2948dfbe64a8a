//! Protection information, shown and hidden.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use longbus_block::{
    Backend, Channel, Error, FileDisk, FileOptions, Info, Io, MemoryDisk, NullDisk, OpKind,
    ProtectedDisk, ProtectedLayout,
};
use longbus_conformance::{Data, Host, Model, NQN, Reply, Rig, deallocate, noise};
use longbus_target::{NamespaceOptions, Protection};
use longbus_wire::identify::{self, cns};
use longbus_wire::opcode::nvm;
use longbus_wire::protection::{Format, Guard, Tags, Type};
use longbus_wire::{Command, Status};
use tempfile::NamedTempFile;

use crate::copy::copy;
use crate::disks::Device;
use crate::{on, rig};

const CHECK_ALL: u8 = Tags::CHECK_GUARD | Tags::CHECK_APPLICATION | Tags::CHECK_REFERENCE;
const LABEL: &str = "Longbus protected disk, format 1: blocks of 512, type 1, 16-bit guard";
const FILE_BYTES: u64 = 1 << 20;

struct Protected {
    rig: Rig,
    host: Host,
    file: NamedTempFile,
    format: Format,
}

fn open(file: &NamedTempFile) -> Arc<dyn Backend> {
    Arc::new(FileDisk::open(file, &FileOptions::default()).unwrap())
}

fn serve(rig: &Rig, disk: &Arc<dyn Backend>, protection: Protection) -> Result<u32, String> {
    let mut options = NamespaceOptions::default();
    options.protection = Some(protection);
    rig.target.add_namespace(NQN, disk.clone(), &options).map_err(|error| error.to_string())
}

fn add(rig: &Rig, file: &NamedTempFile, protection: Protection) -> Result<u32, String> {
    serve(rig, &open(file), protection)
}

fn hidden() -> Protection {
    Protection::new(Format::new(Type::One, Guard::Crc16), true)
}

/// It lies beside the build, since `/tmp` is often in memory and has no direct I/O.
fn empty_file() -> NamedTempFile {
    let file = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    file.as_file().set_len(FILE_BYTES).unwrap();
    file
}

fn tags(prinfo: u8, reference: u64) -> Tags {
    let mut tags = Tags::new(prinfo, reference);
    (tags.application, tags.application_mask) = (0x1234, 0xff00);
    tags
}

fn command(opcode: u8, slba: u64, blocks: u16, tags: Tags) -> Command {
    let mut command = Command::blocks(opcode, 2, slba, blocks - 1);
    tags.apply(&mut command);
    command
}

impl Protected {
    fn new(kind: Type, guard: Guard, hidden: bool) -> Self {
        let (mut rig, file, format) = (rig(), empty_file(), Format::new(kind, guard));
        assert_eq!(add(&rig, &file, Protection::new(format, hidden)), Ok(2));
        Self { host: rig.host(), rig, file, format }
    }

    fn call(&mut self, command: Command, data: Data) -> Reply {
        self.rig.call(self.host.io, command, data)
    }

    /// `data` with protection information after each block.
    fn extended(&self, data: &[u8], tags: Tags) -> Vec<u8> {
        let block = |(index, data): (u32, &[u8])| {
            let mut information = vec![0; self.format.bytes()];
            self.format.generate(tags, index, data, &mut information);
            [data, &information].concat()
        };
        (0..).zip(data.chunks(512)).flat_map(block).collect()
    }

    fn flip_bit(&self, block: u64, byte: u64) {
        let (file, mut value): (&File, _) = (self.file.as_file(), [0]);
        let at = 4096 + block * (512 + self.format.bytes() as u64) + byte;
        file.read_exact_at(&mut value, at).unwrap();
        file.write_all_at(&[value[0] ^ 0x10], at).unwrap();
    }
}

fn every_format() -> impl Iterator<Item = (Type, Guard)> {
    let kinds = [Type::One, Type::Two, Type::Three].into_iter();
    kinds.flat_map(|kind| [(kind, Guard::Crc16), (kind, Guard::Crc64)])
}

#[test]
fn every_format_is_announced_and_keeps_what_either_side_generates() {
    for (kind, guard) in every_format() {
        let mut it = Protected::new(kind, guard, false);
        let id: identify::Namespace = it.rig.identify(it.host.admin, cns::NAMESPACE, 2);
        let nvm: identify::NvmNamespace =
            it.rig.identify(it.host.admin, cns::COMMAND_SET_NAMESPACE, 2);
        let (ms, pif) = if guard == Guard::Crc16 { (8, 0) } else { (16, 0x100) };
        assert_eq!(
            (id.format().ms.get(), id.dps, id.flbas, nvm.elbaf[0].get()),
            (ms, kind as u8, 0x10, pif)
        );
        assert_eq!(id.nsze, (FILE_BYTES - 4096) / u64::from(512 + ms));

        // More blocks than one piece holds.
        let (data, shown, stripped) =
            (noise(1, 200 * 512), tags(CHECK_ALL, 7), tags(CHECK_ALL | Tags::ACTION, 7));
        let extended = it.extended(&data, shown);
        it.call(command(nvm::WRITE, 7, 200, shown), Data::Out(extended.clone())).ok();
        assert_eq!(
            it.call(command(nvm::READ, 7, 200, stripped), Data::In(data.len())).ok().data,
            data
        );
        it.call(command(nvm::WRITE_ZEROES, 7, 200, tags(Tags::ACTION, 7)), Data::None).ok();
        let zeros = it.extended(&vec![0; data.len()], shown);
        assert_eq!(
            it.call(command(nvm::READ, 7, 200, shown), Data::In(zeros.len())).ok().data,
            zeros
        );
        it.call(command(nvm::WRITE, 7, 200, stripped), Data::Out(data)).ok();
        assert_eq!(
            it.call(command(nvm::READ, 7, 200, shown), Data::In(zeros.len())).ok().data,
            extended
        );
        it.call(command(nvm::COMPARE, 7, 200, shown), Data::Out(extended)).ok();
        let differs = it.call(command(nvm::COMPARE, 7, 200, shown), Data::Out(zeros));
        assert_eq!(differs.status(), Status::COMPARE_FAILURE);

        let unwritten = it.call(
            command(nvm::READ, 900, 1, tags(CHECK_ALL, 900)),
            Data::In(512 + usize::from(ms)),
        );
        assert_eq!(unwritten.ok().data, [vec![0; 512], vec![0xff; ms.into()]].concat());
    }
}

#[test]
fn each_check_is_made_only_when_asked_for() {
    for (kind, guard) in every_format() {
        let mut it = Protected::new(kind, guard, false);
        let good = it.extended(&noise(2, 512), tags(0, 5));
        let counted =
            if kind == Type::Three { Status::SUCCESS } else { Status::REFERENCE_TAG_CHECK_ERROR };
        let application = 512 + if guard == Guard::Crc16 { 2 } else { 8 };
        for (byte, check, status) in [
            (100, Tags::CHECK_GUARD, Status::GUARD_CHECK_ERROR),
            (application, Tags::CHECK_APPLICATION, Status::APPLICATION_TAG_CHECK_ERROR),
            (application + 1, Tags::CHECK_APPLICATION, Status::SUCCESS),
            (good.len() - 1, Tags::CHECK_REFERENCE, counted),
        ] {
            let mut bad = good.clone();
            bad[byte] ^= 1;
            let mut run = |opcode, prinfo, data| {
                it.call(command(opcode, 5, 1, tags(prinfo, 5)), data).status()
            };
            assert_eq!(run(nvm::WRITE, check, Data::Out(bad.clone())), status, "{kind:?} {byte}");
            assert_eq!(
                run(nvm::WRITE, CHECK_ALL & !check, Data::Out(bad.clone())),
                Status::SUCCESS
            );
            assert_eq!(run(nvm::READ, check, Data::In(bad.len())), status);
            assert_eq!(run(nvm::VERIFY, check, Data::None), status);
            assert_eq!(run(nvm::READ, CHECK_ALL & !check, Data::In(bad.len())), Status::SUCCESS);
        }
        let astray = it.call(command(nvm::VERIFY, 900, 1, tags(CHECK_ALL, 6)), Data::None).status();
        assert_eq!(astray == Status::INVALID_PROTECTION_INFORMATION, kind == Type::One);
        let plain = it.call(command(nvm::READ, 5, 1, tags(0, 5)), Data::In(512));
        assert_eq!(plain.status(), Status::DATA_SGL_LENGTH_INVALID);
    }
}

#[test]
fn hidden_protection_turns_a_flipped_bit_into_a_guard_error() {
    for guard in [Guard::Crc16, Guard::Crc64] {
        let mut it = Protected::new(Type::One, guard, true);
        let id: identify::Namespace = it.rig.identify(it.host.admin, cns::NAMESPACE, 2);
        assert_eq!((id.format().ms.get(), id.dps, id.flbas), (0, 0, 0));
        let (data, none) = (noise(3, 8 * 512), Tags::default());
        it.call(command(nvm::WRITE, 0, 8, none), Data::InCapsule(data.clone())).ok();
        let (to, sources) = copy(2, 100, &[(4, 4), (0, 4)]);
        it.call(to, sources).ok();
        let copied = it.call(command(nvm::READ, 100, 8, none), Data::In(4096)).ok().data;
        assert_eq!(copied, [&data[2048..], &data[..2048]].concat());

        // In data, in a guard, and in a block that was never written.
        for (block, byte) in [(1, 77), (2, 512), (50, 0)] {
            it.flip_bit(block, byte);
            let read = it.call(command(nvm::READ, block, 1, none), Data::In(512));
            assert_eq!((read.status(), read.data.len()), (Status::GUARD_CHECK_ERROR, 0));
            let (to, sources) = copy(2, 200, &[(block, 1)]);
            assert_eq!(it.call(to, sources).status(), Status::GUARD_CHECK_ERROR);
        }
        assert_eq!(
            it.call(command(nvm::READ, 3, 1, none), Data::In(512)).ok().data,
            data[1536..2048]
        );
        it.call(command(nvm::WRITE_ZEROES, 1, 2, none), Data::None).ok();
        assert_eq!(it.call(command(nvm::READ, 1, 2, none), Data::In(1024)).ok().data, [0; 1024]);
    }
}

#[test]
fn a_fused_pair_compares_and_writes_protected_blocks() {
    let mut it = Protected::new(Type::One, Guard::Crc16, false);
    let (shown, old, new) = (tags(CHECK_ALL, 9), noise(4, 1024), noise(5, 1024));
    let (old, new) = (it.extended(&old, shown), it.extended(&new, shown));
    it.call(command(nvm::WRITE, 9, 2, shown), Data::Out(old.clone())).ok();
    let failed = [Status::COMPARE_FAILURE, Status::FUSED_PARTNER_FAILED];
    for expected in [[Status::SUCCESS; 2], failed] {
        let halves =
            [(nvm::COMPARE, 1, &old), (nvm::WRITE, 2, &new)].map(|(opcode, half, data)| {
                let mut command = command(opcode, 9, 2, shown);
                command.flags |= half;
                it.rig.submit(it.host.io, command, Data::Out(data.clone()))
            });
        assert_eq!(halves.map(|half| it.rig.wait(half).status()), expected);
        assert_eq!(it.call(command(nvm::READ, 9, 2, shown), Data::In(1040)).ok().data, new);
    }
}

#[test]
fn a_disk_of_format_1_opens_and_other_contents_are_refused() {
    let (mut rig, file) = (rig(), empty_file());
    let protection = |kind| Protection::new(Format::new(kind, Guard::Crc16), true);
    file.as_file().write_all_at(b"a file system", 1024).unwrap();
    assert!(add(&rig, &file, protection(Type::One)).unwrap_err().contains("holds other data"));

    let file = empty_file();
    file.as_file().write_all_at(format!("{LABEL}\n").as_bytes(), 0).unwrap();
    // Block 1 is zeros and then "123456789", so its guard is the CRC's check value.
    let end = [&b"123456789"[..], &(!0xd0db_0000_0000_0001_u64).to_be_bytes()].concat();
    file.as_file().write_all_at(&end, 4096 + 520 + 503).unwrap();
    assert!(add(&rig, &file, protection(Type::Two)).unwrap_err().contains("type 1, 16-bit"));
    assert_eq!(add(&rig, &file, protection(Type::One)), Ok(2));
    let host = rig.host();
    let read = rig.call(host.io, Command::blocks(nvm::READ, 2, 1, 0), Data::In(512));
    assert!(read.ok().data.ends_with(b"\x00123456789"));
}

#[test]
fn only_a_disk_that_is_all_zeros_is_labelled_unasked() {
    const TEBIBYTE: u64 = 1 << 40;
    let rig = rig();
    for at in [4096, 65_600, TEBIBYTE - 1] {
        let file = empty_file();
        file.as_file().set_len(TEBIBYTE).unwrap();
        file.as_file().write_all_at(&[1], at).unwrap();
        let refusal = add(&rig, &file, hidden()).unwrap_err();
        assert!(refusal.contains("holds other data") && refusal.contains("longbus format"));
        assert_eq!(Protection::label_of(&open(&file)).unwrap(), None);

        file.as_file().write_all_at(&[0], at).unwrap();
        let disk = open(&file);
        serve(&rig, &disk, hidden()).unwrap();
        assert_eq!(Protection::label_of(&disk).unwrap().unwrap(), LABEL);
    }
    let (memory, null) = (MemoryDisk::new(1 << 36, 512), NullDisk::new(TEBIBYTE, 512));
    serve(&rig, &(Arc::new(memory.unwrap()) as _), hidden()).unwrap();
    serve(&rig, &(Arc::new(null.unwrap()) as _), hidden()).unwrap();
}

#[test]
fn formatting_erases_a_disk_and_leaves_its_holes() {
    let (rig, file) = (rig(), empty_file());
    file.as_file().write_all_at(&noise(6, 10_000), 0).unwrap();
    file.as_file().write_all_at(&[1], FILE_BYTES - 1).unwrap();
    hidden().format_disk(&open(&file)).unwrap();
    assert!(file.as_file().metadata().unwrap().blocks() * 512 < FILE_BYTES / 2);
    let contents = fs::read(&file).unwrap();
    let rest = contents.strip_prefix(format!("{LABEL}\n").as_bytes()).unwrap();
    assert!(rest.iter().all(|&byte| byte == 0));
    add(&rig, &file, hidden()).unwrap();
}

#[test]
fn a_format_that_is_cut_short_leaves_a_disk_that_is_refused() {
    let (mut rig, model) = (rig(), Model::new(65_536));
    let disk: Arc<dyn Backend> = Arc::new(Device(model.clone()));
    let (nsid, host) = (serve(&rig, &disk, hidden()).unwrap(), rig.host());
    rig.call(host.io, Command::blocks(nvm::WRITE, nsid, 9, 0), Data::Out(vec![1; 512])).ok();
    rig.control(move |target| target.remove_namespace(NQN, nsid)).unwrap();

    model.set(|it| it.fail = Some((OpKind::Discard, Error::NoSpace)));
    hidden().format_disk(&disk).unwrap_err();
    model.power_cut();
    assert!(serve(&rig, &disk, hidden()).unwrap_err().contains("formatting was cut short"));
    assert!(Protection::label_of(&disk).unwrap().is_some());

    model.set(|it| it.fail = None);
    hidden().format_disk(&disk).unwrap();
    model.power_cut();
    assert!(model.contents(4096..65_536).iter().all(|&byte| byte == 0));
    serve(&rig, &disk, hidden()).unwrap();
}

#[test]
fn a_hint_leaves_protected_blocks_alone_where_no_zeros_are_promised() {
    let mut rig = rig();
    let disk: Arc<dyn Backend> = Arc::new(Device(Model::new(65_536)));
    let (nsid, io) = (serve(&rig, &disk, hidden()).unwrap(), rig.host().io);
    rig.call(io, Command::blocks(nvm::WRITE, nsid, 9, 0), Data::Out(vec![1; 512])).ok();
    let (trim, ranges) = deallocate(&[(0, 100)]);
    rig.call(io, on(nsid, trim), ranges).ok();
    let read = rig.call(io, Command::blocks(nvm::READ, nsid, 9, 0), Data::In(512));
    assert_eq!(read.ok().data, [1; 512]);
}

#[test]
fn a_disk_that_has_metadata_is_served_as_it_is_and_only_with_protection() {
    let file = empty_file();
    let disk = ProtectedDisk::new(open(&file), ProtectedLayout::new(1, 16)).unwrap();
    let disk: Arc<dyn Backend> = Arc::new(disk);
    let mut rig = rig();
    let plain = rig.target.add_namespace(NQN, disk.clone(), &NamespaceOptions::default());
    assert!(plain.unwrap_err().to_string().contains("has 8 bytes of metadata"));
    let nsid = serve(&rig, &disk, hidden()).unwrap();
    let io = rig.host().io;
    let last = (FILE_BYTES - 4096) / 520 - 1;
    let write = |slba| Command::blocks(nvm::WRITE, nsid, slba, 0);
    rig.call(io, write(last), Data::Out(vec![7; 512])).ok();
    let beyond = rig.call(io, write(last + 1), Data::Out(vec![7; 512]));
    assert_eq!(beyond.status(), Status::LBA_OUT_OF_RANGE);
    let mut stored = [0; 512];
    file.as_file().read_exact_at(&mut stored, 4096 + last * 520).unwrap();
    assert_eq!(stored, [7; 512]);
}

#[test]
fn a_disk_that_is_too_large_to_search_must_be_formatted() {
    /// It cannot say where its holes are.
    #[derive(Debug)]
    struct Opaque(Arc<NullDisk>);

    impl Backend for Opaque {
        fn info(&self) -> Info {
            self.0.info()
        }

        fn open(self: Arc<Self>, io: &mut Io) -> io::Result<Box<dyn Channel>> {
            self.0.clone().open(io)
        }
    }

    let disk = Opaque(Arc::new(NullDisk::new((1 << 30) + 512, 512).unwrap()));
    let refusal = serve(&rig(), &(Arc::new(disk) as _), hidden()).unwrap_err();
    assert!(refusal.contains("over 1 GiB") && refusal.contains("longbus format"), "{refusal}");
}
