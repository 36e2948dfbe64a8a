//! The whole terminal, for as long as `top` runs.

use std::io::{self, Stdout};
use std::mem::ManuallyDrop;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{iter, thread};

use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::crossterm::terminal::{self, EnterAlternateScreen, LeaveAlternateScreen};
use ratatui::crossterm::{cursor, execute};
use ratatui::layout::Rect;
use ratatui::{Frame, TerminalOptions, Viewport};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

const PAGE_ROWS: isize = 10;

#[derive(Debug, PartialEq)]
pub enum Input {
    Quit,
    Move(isize),
    ToggleIdle,
    Resize,
}

/// Dropping it puts the terminal back as it was.
pub struct Terminal {
    /// Its own `drop` would panic on a terminal that has hung up.
    output: ManuallyDrop<ratatui::Terminal<CrosstermBackend<Stdout>>>,
    inputs: Receiver<io::Result<Input>>,
}

impl Terminal {
    pub fn take() -> io::Result<Self> {
        let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
        let options = TerminalOptions { viewport: Viewport::Fixed(area()) };
        let output = ratatui::Terminal::with_options(CrosstermBackend::new(io::stdout()), options)?;
        let (sender, inputs) = mpsc::channel();
        let taken = Self { output: ManuallyDrop::new(output), inputs };
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), EnterAlternateScreen, terminal::Clear(terminal::ClearType::All))?;

        // Keys have a thread of their own: reading them ends neither on a signal nor on a hang-up.
        let keys = sender.clone();
        thread::Builder::new().spawn(move || {
            let events = iter::repeat_with(event::read);
            let mut inputs = events.filter_map(|event| event.map(decode).transpose());
            inputs.try_for_each(|input| keys.send(input))
        })?;
        thread::Builder::new()
            .spawn(move || signals.forever().try_for_each(|_| sender.send(Ok(Input::Quit))))?;
        Ok(taken)
    }

    /// Returns false if the terminal has hung up.
    pub fn draw(&mut self, render: impl FnOnce(&mut Frame<'_>)) -> io::Result<bool> {
        let area = area();
        let same_size = area == self.output.get_frame().area();
        let resized = if same_size { Ok(()) } else { self.output.resize(area) };
        match resized.and_then(|()| self.output.draw(render)) {
            Err(error) if error.raw_os_error() == Some(libc::EIO) => Ok(false),
            drawn => drawn.map(|_| true),
        }
    }

    /// Waits for a key, a signal or a new size.
    pub fn input(&self, timeout: Duration) -> io::Result<Option<Input>> {
        self.inputs.recv_timeout(timeout).ok().transpose()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // These fail only if the terminal has gone.
        let _ = execute!(io::stdout(), cursor::Show, LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}

/// A serial console may not know its own size.
fn area() -> Rect {
    match terminal::window_size().map(|size| (size.columns, size.rows)) {
        Ok((0, _) | (_, 0)) | Err(_) => Rect::new(0, 0, 80, 24),
        Ok((columns, rows)) => Rect::new(0, 0, columns, rows),
    }
}

fn decode(event: Event) -> Option<Input> {
    let key = match event {
        Event::Key(key) => key,
        Event::Resize(..) => return Some(Input::Resize),
        _ => return None,
    };
    if key.modifiers.contains(KeyModifiers::CONTROL) && key.code.as_char().is_some() {
        // In raw mode Ctrl-C and Ctrl-\ are keys. The second has the same code as Ctrl-4.
        return matches!(key.code, KeyCode::Char('c' | '4')).then_some(Input::Quit);
    }
    match key.code {
        KeyCode::Char('q') => Some(Input::Quit),
        KeyCode::Char('i') => Some(Input::ToggleIdle),
        KeyCode::Char('k') | KeyCode::Up => Some(Input::Move(-1)),
        KeyCode::Char('j') | KeyCode::Down => Some(Input::Move(1)),
        KeyCode::PageUp => Some(Input::Move(-PAGE_ROWS)),
        KeyCode::PageDown => Some(Input::Move(PAGE_ROWS)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use ratatui::crossterm::event::KeyEvent;

    use super::*;

    #[test]
    fn each_key_has_its_effect() {
        for (code, modifiers, input) in [
            (KeyCode::Char('q'), KeyModifiers::NONE, Some(Input::Quit)),
            (KeyCode::Char('c'), KeyModifiers::CONTROL, Some(Input::Quit)),
            (KeyCode::Char('c'), KeyModifiers::NONE, None),
            (KeyCode::Char('z'), KeyModifiers::CONTROL, None),
            (KeyCode::Char('i'), KeyModifiers::NONE, Some(Input::ToggleIdle)),
            (KeyCode::Char('k'), KeyModifiers::NONE, Some(Input::Move(-1))),
            (KeyCode::Char('j'), KeyModifiers::NONE, Some(Input::Move(1))),
            (KeyCode::Up, KeyModifiers::NONE, Some(Input::Move(-1))),
            (KeyCode::Down, KeyModifiers::NONE, Some(Input::Move(1))),
            (KeyCode::PageUp, KeyModifiers::NONE, Some(Input::Move(-10))),
            (KeyCode::PageDown, KeyModifiers::NONE, Some(Input::Move(10))),
        ] {
            assert_eq!(decode(Event::Key(KeyEvent::new(code, modifiers))), input, "{code}");
        }
    }
}
