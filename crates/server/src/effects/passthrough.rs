//! Passing commands to a local NVMe namespace, through the kernel's ioctls.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use longbus_memory::{Buffer, PAGE_BYTES};
use longbus_target::{Call, Handler, Handlers};
use longbus_wire::opcode::nvm;
use longbus_wire::{Direction, Status};

use crate::disk::Passthrough;
use crate::error::Error;
use crate::lock;

/// How many commands a device works on at once. Others wait, as far as their queues allow.
const THREADS: usize = 8;
/// From `linux/nvme_ioctl.h`: `NVME_IOCTL_ID`, `NVME_IOCTL_ADMIN64_CMD` and `NVME_IOCTL_IO64_CMD`.
const IOCTL_ID: u32 = 0x4e40;
const IOCTL_ADMIN: u32 = 0xc050_4e47;
const IOCTL_IO: u32 = 0xc050_4e48;

/// `struct nvme_passthru_cmd64`.
#[derive(Default)]
#[repr(C)]
struct Request {
    opcode: u8,
    flags: u8,
    reserved1: u16,
    nsid: u32,
    cdw2_3: [u32; 2],
    metadata: u64,
    address: u64,
    metadata_len: u32,
    data_len: u32,
    cdw10_15: [u32; 6],
    timeout_ms: u32,
    reserved2: u32,
    result: u64,
}

const _: () = assert!(size_of::<Request>() == 0x50);

struct Device {
    file: File,
    nsid: u32,
}

/// One kind of command's way to the device's threads, which end when no such way is left.
#[derive(Debug)]
struct Route {
    ioctl: u32,
    calls: Sender<(u32, Call)>,
}

impl Handler for Route {
    fn handle(&self, call: Call) {
        // If the threads have gone, dropping the call fails it.
        let _ = self.calls.send((self.ioctl, call));
    }
}

/// Handlers that pass the `allowed` commands to the namespace at `path`.
pub fn handlers(path: &Path, read_only: bool, allowed: &Passthrough) -> Result<Handlers, Error> {
    let failed = |error| {
        Error::invalid(format!(
            "{path:?} cannot take NVMe commands: {error}; name a device such as /dev/nvme0n1"
        ))
    };
    let device = Arc::new(Device::open(path, read_only).map_err(failed)?);
    let (calls, inbox) = mpsc::channel();
    let route = |ioctl| Arc::new(Route { ioctl, calls: calls.clone() });
    let mut handlers = Handlers::default();
    for &opcode in &allowed.io {
        handlers.io(
            opcode,
            !matches!(opcode, nvm::READ | nvm::COMPARE | nvm::VERIFY),
            route(IOCTL_IO),
        )?;
    }
    for &opcode in &allowed.admin {
        handlers.admin(opcode, true, route(IOCTL_ADMIN))?;
    }
    let inbox = Arc::new(Mutex::new(inbox));
    for _ in 0..THREADS {
        let (device, inbox) = (device.clone(), inbox.clone());
        thread::Builder::new()
            .name("longbus-nvme".into())
            .spawn(move || device.serve(&inbox))
            .map_err(failed)?;
    }
    Ok(handlers)
}

impl Device {
    fn open(path: &Path, read_only: bool) -> io::Result<Self> {
        let file = File::options().read(true).write(!read_only).open(path)?;
        // SAFETY: this request takes no argument, and other drivers refuse its number.
        let nsid = unsafe { libc::ioctl(file.as_raw_fd(), IOCTL_ID as _) };
        Ok(Self { nsid: nsid.try_into().map_err(|_| io::Error::last_os_error())?, file })
    }

    fn serve(&self, inbox: &Mutex<Receiver<(u32, Call)>>) {
        let next = || lock(inbox).recv();
        while let Ok((ioctl, mut call)) = next() {
            let result = self.execute(ioctl, &mut call);
            call.complete(result);
        }
    }

    fn execute(&self, ioctl: u32, call: &mut Call) -> Result<u64, Status> {
        let (command, len) = (*call.command(), call.data_bytes());
        let mut pages = Buffer::new(len.max(1).next_multiple_of(PAGE_BYTES))
            .map_err(|_| Status::DATA_TRANSFER_ERROR)?;
        let data = &mut pages[..len];
        let data_len = data.len().try_into().map_err(|_| Status::INVALID_FIELD)?;
        call.read_at(0, data);
        let words = [
            command.cdw10,
            command.cdw11,
            command.cdw12,
            command.cdw13,
            command.cdw14,
            command.cdw15,
        ];
        let mut request = Request {
            opcode: command.opcode,
            nsid: self.nsid,
            cdw2_3: [command.cdw2.get(), command.cdw3.get()],
            address: if data.is_empty() { 0 } else { data.as_mut_ptr().expose_provenance() as u64 },
            data_len,
            cdw10_15: words.map(Into::into),
            ..Request::default()
        };
        // SAFETY: `request` has the layout that the number implies, and the kernel maps only the
        // `data_len` bytes of `data`, which outlives the call. It maps whole pages, and a command
        // whose fields we cannot check may have the device use all of them: they are ours alone.
        let status = unsafe { libc::ioctl(self.file.as_raw_fd(), ioctl as _, &raw mut request) };
        match u16::try_from(status).map(u16::to_be_bytes) {
            Ok([0, 0]) => {}
            Ok([kind, code]) => return Err(Status::new(kind, code)),
            Err(_) if io::Error::last_os_error().kind() == io::ErrorKind::PermissionDenied => {
                return Err(Status::INVALID_OPCODE);
            }
            Err(_) => return Err(Status::DATA_TRANSFER_ERROR),
        }
        if command.direction(data_len) == Direction::ControllerToHost {
            call.write_at(0, data);
        }
        Ok(request.result)
    }
}
