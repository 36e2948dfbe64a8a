//! Runs a command with io_uring refused, as container runtimes refuse it.
//!
//! ```text
//! cargo run -p longbus-block --example without-io-uring -- cargo test -p longbus-block
//! ```

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut words = env::args_os().skip(1);
    let program = words.next().ok_or("usage: without-io-uring COMMAND [ARGUMENT]...")?;

    let step = |code: u32, k, jf| code.try_into().map(|code| sock_filter { code, jt: 0, jf, k });
    let mut filter = [
        // The call's number is the first word of `seccomp_data`.
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0)?,
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_io_uring_setup.try_into()?, 1)?,
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM.unsigned_abs(), 0)?,
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0)?,
    ];
    let filter = sock_fprog { len: filter.len().try_into()?, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `filter` points to as many instructions as it says, and the kernel copies them.
    if unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter) } != 0 {
        return Err(io::Error::last_os_error().into());
    }
    if io_uring::IoUring::new(1).is_ok() {
        return Err("the filter did not refuse io_uring".into());
    }
    Err(Command::new(program).args(words).exec().into())
}
