//! Running `longbus`: a [`Folder`] to run it in, and a [`Server`] that is killed when dropped.

mod folder;
mod root;
mod server;

pub use longbus_testing::eventually;

pub use self::folder::{Folder, LONGBUS, in_folder, long_form, longbus, run};
pub use self::root::{Undo, Volume, system};
pub use self::server::{Server, Successor, field};

/// The subsystem of most tests.
pub const NQN: &str = "nqn.2026-12.org.example:one";
