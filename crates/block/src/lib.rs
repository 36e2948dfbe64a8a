//! Block storage behind one trait.

mod backend;
mod io;
mod op;

pub use backend::{Access, Backend, Channel, Info, LeaseEnd, Submitted};
pub use io::{Completer, Io};
pub use op::{Completion, Error, Op, OpKind};
