//! The filter program's instructions.
//!
//! It builds on its stack the [`Key`] of each filter that would match the frame, in order of
//! precedence, and looks up those whose class has filters. `Filter::matching` does the same.

use std::os::fd::RawFd;

use super::assembler::Operation::{Add, And, Move, Multiply};
use super::assembler::Register::{self, R0, R1, R2, R3, R4, R5, R6, R7, R8, R9, R10};
use super::assembler::Size::{self, U8, U16, U32, U64};
use super::assembler::Test::{Above, AtLeast, Below, Equal, NotEqual};
use super::assembler::{Assembler, Label};
use crate::filter::{Class, Key, QUEUE_PAIR_AT};
use crate::headers::{FRAGMENT_MASK, TYPE_IPV4, TYPE_IPV6, TYPES_VLAN, VLAN_MASK};
use crate::xdp::bpf::Instruction;

const XDP_PASS: i32 = 2;
const MAP_LOOKUP_ELEM: i32 = 1;
const REDIRECT_MAP: i32 = 51;

// These last through the whole program.
const CONTEXT: Register = R6;
const FRAME: Register = R7;
const CLASSES: Register = R8;
/// The VLAN id in network order, or `UNTAGGED`.
const VLAN: Register = R9;
const UNTAGGED: i32 = 1 << 16;

// These last until the first look-up.
const CURSOR: Register = R2;
const END: Register = R3;
/// What the header at the cursor is: an Ethernet type, then an IP protocol.
const NEXT: Register = R5;

/// Below the key: the queue pair as a key has it, or all ones if the packet is too short.
const QUEUE_PAIR: (Register, i16) = (R10, -64);
const _: () = assert!(Key::BYTES + 4 <= 64);

/// The maps that the program reads.
pub(super) struct Tables {
    pub(super) classes: RawFd,
    pub(super) filters: RawFd,
    pub(super) sockets: RawFd,
    /// How many entries of `sockets` each virtual interface has.
    pub(super) queues: i32,
}

pub(super) fn assemble(tables: &Tables) -> Vec<Instruction> {
    let mut asm = Assembler::default();
    let [link, pass, found] = [(); 3].map(|()| asm.label());
    let mut code = Code { asm, tables, link, pass, found };
    code.parse_ethernet();
    code.parse_ip();
    code.try_transport_filters();
    code.try_link_filters();
    code.conclude();
    code.asm.finish()
}

/// A header field's value as a 16-bit load sees it.
fn wire(value: u16) -> i32 {
    value.to_be().into()
}

/// The place of a field of the key.
fn key(field: usize) -> (Register, i16) {
    (R10, -i16::try_from(Key::BYTES - field).expect("a key is short"))
}

struct Code<'a> {
    asm: Assembler,
    tables: &'a Tables,
    link: Label,
    pass: Label,
    found: Label,
}

impl Code<'_> {
    fn parse_ethernet(&mut self) {
        let [tagged, done] = [(); 2].map(|()| self.asm.label());
        self.asm.compute(Move, CONTEXT, R1);
        self.asm.load_map_value(R1, self.tables.classes);
        self.asm.load(U32, CLASSES, (R1, 0));
        self.asm.jump_if(CLASSES, Equal, 0, self.pass);
        // `struct xdp_md` starts with the frame's start and end.
        self.asm.load(U32, FRAME, (CONTEXT, 0));
        self.asm.load(U32, END, (CONTEXT, 4));
        self.asm.compute(Move, CURSOR, FRAME);
        self.require(14, self.pass);
        self.asm.load(U16, NEXT, (CURSOR, 12));
        self.asm.compute(Add, CURSOR, 14);
        self.asm.compute(Move, VLAN, UNTAGGED);
        self.asm.jump_if(NEXT, Equal, wire(TYPES_VLAN[0]), tagged);
        self.asm.jump_if(NEXT, NotEqual, wire(TYPES_VLAN[1]), done);
        self.asm.place(tagged);
        self.require(4, self.link);
        self.asm.load(U16, VLAN, (CURSOR, 0));
        self.asm.compute(And, VLAN, wire(VLAN_MASK));
        self.asm.load(U16, NEXT, (CURSOR, 2));
        self.asm.compute(Add, CURSOR, 4);
        self.asm.place(done);
    }

    fn parse_ip(&mut self) {
        let [version_6, done] = [(); 2].map(|()| self.asm.label());
        self.clear(0..Key::BYTES);
        self.asm.jump_if(NEXT, Equal, wire(TYPE_IPV6), version_6);
        self.asm.jump_if(NEXT, NotEqual, wire(TYPE_IPV4), self.link);
        self.require(20, self.link);
        self.asm.load(U16, R4, (CURSOR, 6));
        self.asm.compute(And, R4, wire(FRAGMENT_MASK));
        self.asm.jump_if(R4, NotEqual, 0, self.link);
        self.asm.store(U8, key(Key::IP_VERSION), 4);
        self.copy(U32, Key::REMOTE, (CURSOR, 12));
        self.copy(U32, Key::LOCAL, (CURSOR, 16));
        self.asm.load(U8, NEXT, (CURSOR, 9));
        self.asm.load(U8, R4, (CURSOR, 0));
        self.asm.compute(And, R4, 0xf);
        self.asm.jump_if(R4, Below, 5, self.link);
        // Adding a variable to a pointer would need CAP_PERFMON, so step over options one by one.
        self.asm.compute(Add, CURSOR, 20);
        for words in 6..16 {
            self.asm.jump_if(R4, Below, words, done);
            self.asm.compute(Add, CURSOR, 4);
        }
        self.asm.jump(done);

        self.asm.place(version_6);
        self.require(40, self.link);
        self.asm.store(U8, key(Key::IP_VERSION), 6);
        for (to, from) in [(Key::REMOTE, 8), (Key::LOCAL, 24)] {
            self.copy(U64, to, (CURSOR, from));
            self.copy(U64, to + 8, (CURSOR, from + 8));
        }
        self.asm.load(U8, NEXT, (CURSOR, 6));
        self.asm.compute(Add, CURSOR, 40);
        self.asm.place(done);
    }

    /// Protocols other than TCP and UDP need no test: no key has them.
    fn try_transport_filters(&mut self) {
        self.require(4, self.link);
        self.asm.store(U8, key(Key::PROTOCOL), NEXT);
        self.copy(U16, Key::REMOTE_PORT, (CURSOR, 0));
        self.copy(U16, Key::LOCAL_PORT, (CURSOR, 2));
        self.save_queue_pair();
        self.look_up(Class::Flow);
        self.asm.store(U16, key(Key::REMOTE_PORT), 0);
        self.clear(Key::REMOTE..Key::BYTES);
        self.copy(U32, Key::REMOTE, QUEUE_PAIR);
        self.look_up(Class::QueuePair);
        self.asm.store(U32, key(Key::REMOTE), 0);
        self.look_up(Class::Local);
        self.clear(Key::LOCAL..Key::REMOTE);
        self.look_up(Class::Port);
    }

    /// The protocol and the port need no test either: every key of that class has RoCEv2's.
    fn save_queue_pair(&mut self) {
        let short = self.asm.label();
        let at = i16::try_from(QUEUE_PAIR_AT).expect("a small offset");
        self.asm.store(U32, QUEUE_PAIR, -1);
        self.require(i32::from(at) + 4, short);
        self.asm.load(U32, R1, (CURSOR, at));
        self.asm.compute(And, R1, i32::from_ne_bytes([0, 0xff, 0xff, 0xff]));
        self.asm.store(U32, QUEUE_PAIR, R1);
        self.asm.place(short);
    }

    fn try_link_filters(&mut self) {
        self.asm.place(self.link);
        self.clear(0..Key::BYTES);
        self.copy(U32, Key::LOCAL, (FRAME, 0));
        self.copy(U16, Key::LOCAL + 4, (FRAME, 4));
        self.look_up_tagged(Class::MacOnVlan);
        self.look_up(Class::Mac);
        self.clear(Key::LOCAL..Key::LOCAL + 8);
        self.look_up_tagged(Class::Vlan);
        let multicast = self.asm.label();
        self.asm.load(U8, R1, (FRAME, 0));
        self.asm.compute(And, R1, 1);
        self.asm.jump_if(R1, NotEqual, 0, multicast);
        self.look_up(Class::AllUnicast);
        self.asm.jump(self.pass);
        self.asm.place(multicast);
        self.look_up(Class::AllMulticast);
        self.asm.jump(self.pass);
    }

    /// Hands the frame to its virtual interface's socket on this queue, or else to the kernel.
    fn conclude(&mut self) {
        self.asm.place(self.found);
        self.asm.load(U32, R2, (R0, 0));
        // `rx_queue_index`.
        self.asm.load(U32, R3, (CONTEXT, 16));
        self.asm.jump_if(R3, AtLeast, self.tables.queues, self.pass);
        self.asm.compute(Multiply, R2, self.tables.queues);
        self.asm.compute(Add, R2, R3);
        self.asm.load_map(R1, self.tables.sockets);
        self.asm.compute(Move, R3, XDP_PASS);
        self.asm.call(REDIRECT_MAP);
        self.asm.exit();
        self.asm.place(self.pass);
        self.asm.compute(Move, R0, XDP_PASS);
        self.asm.exit();
    }

    fn look_up(&mut self, class: Class) {
        let skip = self.asm.label();
        self.asm.compute(Move, R1, CLASSES);
        self.asm.compute(And, R1, 1 << class as i32);
        self.asm.jump_if(R1, Equal, 0, skip);
        self.asm.store(U8, key(Key::CLASS), class as i32);
        self.asm.load_map(R1, self.tables.filters);
        self.asm.compute(Move, R2, R10);
        self.asm.compute(Add, R2, i32::from(key(0).1));
        self.asm.call(MAP_LOOKUP_ELEM);
        self.asm.jump_if(R0, NotEqual, 0, self.found);
        self.asm.place(skip);
    }

    fn look_up_tagged(&mut self, class: Class) {
        let skip = self.asm.label();
        self.asm.jump_if(VLAN, Equal, UNTAGGED, skip);
        self.asm.store(U16, key(Key::REMOTE_PORT), VLAN);
        self.look_up(class);
        self.asm.store(U16, key(Key::REMOTE_PORT), 0);
        self.asm.place(skip);
    }

    /// Goes to `otherwise` unless the frame has `bytes` more at the cursor.
    fn require(&mut self, bytes: i32, otherwise: Label) {
        self.asm.compute(Move, R1, CURSOR);
        self.asm.compute(Add, R1, bytes);
        self.asm.jump_if(R1, Above, END, otherwise);
    }

    fn copy(&mut self, size: Size, field: usize, from: (Register, i16)) {
        self.asm.load(size, R1, from);
        self.asm.store(size, key(field), R1);
    }

    fn clear(&mut self, fields: std::ops::Range<usize>) {
        for field in fields.step_by(8) {
            self.asm.store(U64, key(field), 0);
        }
    }
}
