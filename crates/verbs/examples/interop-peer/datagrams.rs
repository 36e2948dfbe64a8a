//! Either end of librdmacm's `udaddy`, which looks a queue pair up, and `mckey`, which multicasts.

use std::net::SocketAddr;

use longbus_verbs::{
    Access, Buffer, Completion, CompletionQueue, DATAGRAM_QKEY, Destination, Domain, ExposedMemory,
    GRH_BYTES, Opcode, QueuePair, Request, Transport,
};

use crate::{Result, TIMEOUT, check, completions};

pub struct End {
    domain: Domain,
    pair: QueuePair,
    queue: CompletionQueue<ExposedMemory>,
    size: usize,
    count: usize,
}

impl End {
    pub fn new(domain: &Domain, size: usize, count: usize) -> Result<Self> {
        let mut queue = CompletionQueue::new(domain.device(), 4096)?;
        let pair = domain.queue_pair(Transport::Ud).build(&mut queue)?;
        for _ in 0..count {
            let memory = domain.expose(Buffer::new(GRH_BYTES + size)?, Access::LOCAL_WRITE)?;
            pair.receive(&mut queue, 0, memory)?;
        }
        Ok(Self { domain: domain.clone(), pair, queue, size, count })
    }

    /// Both tools put the sender's queue pair in the immediate data.
    fn send(&mut self, to: &Destination) -> Result {
        let memory = self.domain.expose(Buffer::new(self.size)?, Access::empty())?;
        for _ in 0..self.count {
            let message = Request::send(memory.clone()).immediate(self.pair.number());
            self.pair.send_message(&mut self.queue, to, message)?;
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<Completion<ExposedMemory>> {
        let mut received = Vec::new();
        while received.len() < self.count {
            let done = completions(&mut self.queue)?;
            received.extend(done.into_iter().filter(|done| done.opcode == Opcode::Receive));
        }
        for done in &received {
            check(done.len == GRH_BYTES + self.size, "a datagram had the wrong length")?;
            check(done.immediate == Some(done.source_queue_pair), "wrong immediate data")?;
        }
        Ok(received.swap_remove(0))
    }

    pub fn udaddy_client(mut self, server: SocketAddr) -> Result {
        let address =
            self.domain.device().resolve_address(server, Transport::Ud, TIMEOUT)?.wait()?;
        let route = address.resolve_route(TIMEOUT)?.wait()?;
        self.send(&route.lookup(&self.domain, &[], TIMEOUT)?.wait()?.destination)?;
        self.receive().map(drop)
    }

    pub fn udaddy_server(mut self, port: u16) -> Result {
        let listener = self.domain.device().listen(port, Transport::Ud)?;
        println!("listening");
        listener.get_request(TIMEOUT).wait()?.answer(&self.pair, &[])?.wait()?;
        let first = self.receive()?;
        let mut header = [0; GRH_BYTES];
        first.payload.read_at(0, &mut header);
        let address =
            self.domain.address_handle(&self.domain.device().reply_path(&first, &header)?)?;
        self.send(&Destination { address, number: first.source_queue_pair, qkey: DATAGRAM_QKEY })
    }

    pub fn mckey(mut self, group: SocketAddr, sends: bool) -> Result {
        let address =
            self.domain.device().resolve_address(group, Transport::Ud, TIMEOUT)?.wait()?;
        let membership = address.join(&self.pair, TIMEOUT)?.wait()?;
        println!("listening");
        if sends { self.send(membership.destination()) } else { self.receive().map(drop) }
    }
}
