//! The whole terminal, for as long as `top` runs.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH};
use signal_hook::low_level::pipe;

use crate::monitor::status::print;

/// The alternate screen, no cursor, and no wrapping; then the reverse.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";
const PAGE_ROWS: isize = 10;

pub enum Key {
    Quit,
    Move(isize),
    ToggleIdle,
}

/// Dropping it puts the terminal back as it was.
pub struct Terminal {
    saved: Termios,
    /// Each is readable after its signals.
    ended: UnixStream,
    resized: UnixStream,
}

impl Terminal {
    pub fn take() -> Result<Self> {
        let ended = catch(&[SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
        let resized = catch(&[SIGWINCH])?;
        let terminal = Self { saved: termios::tcgetattr(io::stdin())?, ended, resized };
        let mut mode = terminal.saved.clone();
        mode.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
        mode.special_codes[SpecialCodeIndex::VMIN] = 1;
        mode.special_codes[SpecialCodeIndex::VTIME] = 0;
        // Suspending would leave the shell on this screen.
        mode.special_codes[SpecialCodeIndex::VSUSP] = libc::_POSIX_VDISABLE;
        set_mode(&mode)?;
        print(ENTER)?;
        Ok(terminal)
    }

    /// Columns and lines. A serial console may not know its own.
    pub fn size(&self) -> (usize, usize) {
        match termios::tcgetwinsize(io::stdout()).map(|size| (size.ws_col, size.ws_row)) {
            Ok((0, _) | (_, 0)) | Err(_) => (80, 24),
            Ok((columns, lines)) => (columns.into(), lines.into()),
        }
    }

    pub fn show(&self, lines: &[String]) -> Result<()> {
        print(&format!("\x1b[H{}\x1b[J", lines.join("\x1b[K\r\n"))).map(drop)
    }

    /// Waits for keys, a signal or a new size.
    pub fn keys(&mut self, longest: Duration) -> Result<Vec<Key>> {
        let stdin = io::stdin();
        let wanted = PollFlags::IN;
        let mut watched = [
            PollFd::new(&stdin, wanted),
            PollFd::new(&self.ended, wanted),
            PollFd::new(&self.resized, wanted),
        ];
        match poll(&mut watched, Some(&Timespec::try_from(longest)?)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let [typed, ended, resized] = watched.map(|one| !one.revents().is_empty());
        let mut bytes = [0; 256];
        if resized {
            let _signals = self.resized.read(&mut bytes)?;
        }
        let len = if typed && !ended { rustix::io::read(&stdin, &mut bytes)? } else { 0 };
        Ok(if ended || typed && len == 0 { vec![Key::Quit] } else { decode(&bytes[..len]) })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // It fails only if the terminal has gone.
        let _ = (print(LEAVE), set_mode(&self.saved));
    }
}

fn decode(bytes: &[u8]) -> Vec<Key> {
    let key = |end| match &bytes[..end] {
        [.., b'q'] => Some(Key::Quit),
        [.., b'i'] => Some(Key::ToggleIdle),
        [.., b'k'] | [.., 0x1b, _, b'A'] => Some(Key::Move(-1)),
        [.., b'j'] | [.., 0x1b, _, b'B'] => Some(Key::Move(1)),
        [.., b'[', b'5', b'~'] => Some(Key::Move(-PAGE_ROWS)),
        [.., b'[', b'6', b'~'] => Some(Key::Move(PAGE_ROWS)),
        _ => None,
    };
    (1..=bytes.len()).filter_map(key).collect()
}

fn catch(signals: &[i32]) -> io::Result<UnixStream> {
    let (reader, writer) = UnixStream::pair()?;
    for &signal in signals {
        pipe::register(signal, writer.try_clone()?)?;
    }
    Ok(reader)
}

fn set_mode(mode: &Termios) -> rustix::io::Result<()> {
    termios::tcsetattr(io::stdin(), OptionalActions::Now, mode)
}
