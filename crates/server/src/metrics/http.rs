//! Just enough HTTP for a scraper: one request a connection, on one thread that waits for no client.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

/// A further client takes the place of an earlier one.
const MAX_CLIENTS: usize = 32;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
/// For the whole exchange.
const TIMEOUT: Duration = Duration::from_secs(30);
const TICK: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
const RETRY: Duration = Duration::from_secs(1);

struct Client {
    stream: TcpStream,
    since: Instant,
    stage: Stage,
}

enum Stage {
    Asking(Vec<u8>),
    Taking {
        response: Vec<u8>,
        sent: usize,
    },
    /// Closing a socket that has unread bytes would reset it, and lose the response.
    Leaving,
}

/// Serves `page` at `/metrics`. The listener must be non-blocking. What `enter` returns is held
/// while clients are dealt with.
pub fn run<T>(listener: &TcpListener, enter: impl Fn() -> T, page: impl Fn() -> String) -> ! {
    let mut clients = Vec::new();
    loop {
        if let Err(error) = turn(listener, &mut clients, &enter, &page) {
            tracing::warn!("cannot take a metrics connection: {error}");
            thread::sleep(RETRY);
        }
    }
}

fn turn<T>(
    listener: &TcpListener,
    clients: &mut Vec<Client>,
    enter: &impl Fn() -> T,
    page: &impl Fn() -> String,
) -> io::Result<()> {
    let mut watched: Vec<_> = clients.iter().map(Client::watch).collect();
    watched.push(PollFd::new(listener, PollFlags::IN));
    retry_on_intr(|| poll(&mut watched, (!clients.is_empty()).then_some(&TICK)))?;
    let _entered = enter();
    clients.retain_mut(|client| {
        let stays = client.advance(page).unwrap_or_else(|it| it.kind() == ErrorKind::WouldBlock);
        stays && client.since.elapsed() < TIMEOUT
    });
    let stream = match listener.accept() {
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
        accepted => accepted?.0,
    };
    stream.set_nonblocking(true)?;
    if clients.len() == MAX_CLIENTS {
        let idle = clients.iter().position(|one| !matches!(one.stage, Stage::Taking { .. }));
        clients.remove(idle.unwrap_or(0));
    }
    clients.push(Client { stream, since: Instant::now(), stage: Stage::Asking(Vec::new()) });
    Ok(())
}

impl Client {
    fn watch(&self) -> PollFd<'_> {
        let sending = matches!(self.stage, Stage::Taking { .. });
        PollFd::new(&self.stream, if sending { PollFlags::OUT } else { PollFlags::IN })
    }

    /// Reads or writes once, and returns whether the connection goes on.
    fn advance(&mut self, page: &impl Fn() -> String) -> io::Result<bool> {
        if let Stage::Taking { response, sent } = &mut self.stage {
            *sent += self.stream.write(&response[*sent..])?;
            if *sent == response.len() {
                self.stream.shutdown(Shutdown::Write)?;
                self.stage = Stage::Leaving;
            }
            return Ok(true);
        }
        let mut piece = [0; 4096];
        let len = self.stream.read(&mut piece)?;
        if let (Stage::Asking(request), 1..) = (&mut self.stage, len) {
            request.extend(&piece[..len]);
            if let Some(response) = respond(request, page) {
                self.stage = Stage::Taking { response: response.into_bytes(), sent: 0 };
            }
        }
        Ok(len > 0)
    }
}

/// `None` until the request is whole.
pub fn respond(bytes: &[u8], page: &impl Fn() -> String) -> Option<String> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(bytes);
    let path = request.path.and_then(|target| target.split('?').next());
    let (status, body) = match (parsed, request.method, path) {
        _ if bytes.len() > MAX_REQUEST_BYTES => {
            ("431 Request Header Fields Too Large", "The limit is 16 KiB.\n".to_owned())
        }
        (Ok(httparse::Status::Partial), ..) => return None,
        (Err(error), ..) => ("400 Bad Request", format!("{error}\n")),
        (_, Some("GET" | "HEAD"), Some("/metrics")) => ("200 OK", page()),
        (_, Some("GET" | "HEAD"), _) => ("404 Not Found", "Ask for /metrics.\n".to_owned()),
        _ => ("405 Method Not Allowed", "Use GET.\n".to_owned()),
    };
    Some(format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if request.method == Some("HEAD") { "" } else { &body },
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_request_gets_its_status() {
        let long = format!("GET /metrics HTTP/1.1\r\nCookie: {}", "x".repeat(MAX_REQUEST_BYTES));
        for (request, status, ending) in [
            ("GET /metrics HTTP/1.0\r\n\r\n", "200", "\r\n\r\npage"),
            ("GET /metrics?a=b HTTP/1.1\r\nHost: x\r\n\r\n", "200", "page"),
            ("HEAD /metrics HTTP/1.1\r\n\r\n", "200", "\r\n\r\n"),
            ("GET / HTTP/1.1\r\n\r\n", "404", "/metrics.\n"),
            ("POST /metrics HTTP/1.1\r\n\r\n", "405", "GET.\n"),
            ("\x16\x03\x01", "400", "\n"),
            (&long, "431", "KiB.\n"),
        ] {
            let response = respond(request.as_bytes(), &|| "page".to_owned()).unwrap();
            assert!(&response[9..12] == status && response.ends_with(ending), "{response}");
        }
        assert_eq!(respond(b"GET /metrics HTTP/1.1\r\nHo", &String::new), None);
    }

    #[test]
    fn clients_that_say_or_read_nothing_hold_up_no_other() {
        // More than the sockets' buffers hold.
        const PAGE_BYTES: usize = 16 << 20;
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        thread::spawn(move || run(&listener, || (), || "x".repeat(PAGE_BYTES)));
        let connect = |request: &str| {
            let mut stream = TcpStream::connect(address).unwrap();
            stream.set_read_timeout(Some(TIMEOUT / 2)).unwrap();
            stream.write_all(request.as_bytes()).unwrap();
            stream
        };
        let whole = |mut stream: TcpStream| io::copy(&mut stream, &mut io::sink()).unwrap();
        let slow = connect("GET /metrics HTTP/1.1\r\n\r\n");
        let mut silent: Vec<_> = (0..2 * MAX_CLIENTS).map(|_| connect("")).collect();
        assert!(whole(connect("GET /metrics HTTP/1.1\r\n\r\n")) > PAGE_BYTES as u64);
        assert_eq!(whole(silent.remove(0)), 0, "the oldest silent client makes room");
        assert!(whole(slow) > PAGE_BYTES as u64);
    }
}
