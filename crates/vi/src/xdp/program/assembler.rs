//! An assembler for the part of eBPF (RFC 9669) that the filter program uses.

use std::os::fd::RawFd;

use crate::xdp::bpf::Instruction;

#[derive(Clone, Copy)]
pub(super) enum Register {
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    /// The top of the stack.
    R10,
}

#[derive(Clone, Copy)]
pub(super) enum Size {
    U32 = 0x00,
    U16 = 0x08,
    U8 = 0x10,
    U64 = 0x18,
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Add = 0x00,
    Multiply = 0x20,
    And = 0x50,
    Move = 0xb0,
}

/// Comparisons are unsigned.
#[derive(Clone, Copy)]
pub(super) enum Test {
    Equal = 0x10,
    Above = 0x20,
    AtLeast = 0x30,
    NotEqual = 0x50,
    Below = 0xa0,
}

/// A register or a constant.
#[derive(Clone, Copy)]
pub(super) struct Operand(Option<Register>, i32);

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self(Some(register), 0)
    }
}

impl From<i32> for Operand {
    fn from(constant: i32) -> Self {
        Self(None, constant)
    }
}

/// A place further on in the program.
#[derive(Clone, Copy)]
pub(super) struct Label(usize);

#[derive(Default)]
pub(super) struct Assembler {
    code: Vec<Instruction>,
    /// For each label, the jumps that wait for it to be placed.
    jumps: Vec<Vec<usize>>,
}

impl Assembler {
    pub(super) fn label(&mut self) -> Label {
        self.jumps.push(Vec::new());
        Label(self.jumps.len() - 1)
    }

    pub(super) fn place(&mut self, label: Label) {
        for at in self.jumps[label.0].drain(..) {
            self.code[at].offset = (self.code.len() - at - 1).try_into().expect("a short program");
        }
    }

    pub(super) fn compute(&mut self, operation: Operation, to: Register, by: impl Into<Operand>) {
        self.with_operand(0x07 | operation as u8, to, by.into());
    }

    pub(super) fn load(&mut self, size: Size, to: Register, (base, offset): (Register, i16)) {
        self.emit(0x61 | size as u8, to, base as u8, offset, 0);
    }

    pub(super) fn store(&mut self, size: Size, to: (Register, i16), value: impl Into<Operand>) {
        match value.into() {
            Operand(Some(from), _) => self.emit(0x63 | size as u8, to.0, from as u8, to.1, 0),
            Operand(None, constant) => self.emit(0x62 | size as u8, to.0, 0, to.1, constant),
        }
    }

    /// Loads a reference to a map, for a helper.
    pub(super) fn load_map(&mut self, to: Register, map: RawFd) {
        self.load_wide(to, 1, map);
    }

    /// Loads the address of the only value of an array.
    pub(super) fn load_map_value(&mut self, to: Register, map: RawFd) {
        self.load_wide(to, 2, map);
    }

    pub(super) fn jump_if(&mut self, a: Register, test: Test, b: impl Into<Operand>, to: Label) {
        self.jumps[to.0].push(self.code.len());
        self.with_operand(0x05 | test as u8, a, b.into());
    }

    pub(super) fn jump(&mut self, to: Label) {
        self.jumps[to.0].push(self.code.len());
        self.emit(0x05, Register::R0, 0, 0, 0);
    }

    /// Calls a helper with R1 to R5, which it overwrites. The result is in R0.
    pub(super) fn call(&mut self, helper: i32) {
        self.emit(0x85, Register::R0, 0, 0, helper);
    }

    pub(super) fn exit(&mut self) {
        self.emit(0x95, Register::R0, 0, 0, 0);
    }

    pub(super) fn finish(self) -> Vec<Instruction> {
        assert!(self.jumps.iter().all(Vec::is_empty), "a label was not placed after its jumps");
        self.code
    }

    fn load_wide(&mut self, to: Register, kind: u8, map: RawFd) {
        self.emit(0x18, to, kind, 0, map);
        self.emit(0, Register::R0, 0, 0, 0);
    }

    fn with_operand(&mut self, code: u8, to: Register, operand: Operand) {
        match operand {
            Operand(Some(from), _) => self.emit(code | 0x08, to, from as u8, 0, 0),
            Operand(None, constant) => self.emit(code, to, 0, 0, constant),
        }
    }

    fn emit(&mut self, code: u8, to: Register, from: u8, offset: i16, immediate: i32) {
        let to = to as u8;
        let registers =
            if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        self.code.push(Instruction { code, registers, offset, immediate });
    }
}
