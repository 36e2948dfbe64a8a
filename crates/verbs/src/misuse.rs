//! Programs that must not compile. Each has a twin that differs by one line and does compile, so
//! that it cannot fail for some other reason.

macro_rules! misuse {
    ($($name:ident: $before:literal, $bad:literal, $good:literal;)*) => {$(
        #[doc = concat!("```compile_fail\n", misuse!(@program $before, $bad), "```")]
        #[doc = concat!("```no_run\n", misuse!(@program $before, $good), "```")]
        mod $name {}
    )*};
    (@program $before:literal, $line:literal) => {
        concat!(
            "use longbus_verbs::*;\n",
            "fn case(domain: Domain, pair: QueuePair, mut queue: CompletionQueue<Buffer>,\n",
            "        mut buffer: Buffer, exposed: ExposedMemory) {\n",
            $before, "\n", $line, "\n}\n",
        )
    };
}

misuse! {
    changing_a_buffer_being_sent:
        "let posted = pair.post(&mut queue, Request::send(buffer));",
        "buffer[0] = 1;",
        "posted.unwrap_err().payload[0] = 1;";
    freeing_a_buffer_being_received_into:
        "let posted = pair.receive(&mut queue, 0, buffer);",
        "drop(buffer);",
        "drop(posted);";
    keeping_a_slice_across_a_post:
        "let slice = &buffer[..]; let first = slice[0]; pair.receive(&mut queue, 0, buffer);",
        "dbg!(slice[0]);",
        "dbg!(first);";
    lending_a_buffer_to_a_queue_that_could_be_forgotten:
        "struct Lent<'a>(&'a mut Buffer);",
        "impl Payload for Lent<'_> { fn memory(&mut self) -> Memory<'_> { Memory::Buffer(self.0) } }",
        "impl Payload for Lent<'static> { fn memory(&mut self) -> Memory<'_> { Memory::Buffer(self.0) } }";
    posting_a_buffer_that_others_can_still_read:
        "struct Held<T>(T);",
        "impl Payload for Held<std::rc::Rc<Buffer>> { fn memory(&mut self) -> Memory<'_> { Memory::Buffer(&mut self.0) } }",
        "impl Payload for Held<Box<Buffer>> { fn memory(&mut self) -> Memory<'_> { Memory::Buffer(&mut self.0) } }";
    borrowing_memory_that_a_peer_can_write:
        "",
        "let bytes: &[u8] = &exposed;",
        "let bytes: &[u8] = &exposed.into_buffer().unwrap();";
    using_a_buffer_after_exposing_it:
        "let memory = domain.expose(buffer, Access::REMOTE_WRITE).unwrap();",
        "dbg!(buffer[0]);",
        "memory.read_at(0, &mut [0]);";
    opening_a_window_onto_an_owned_buffer:
        "let mut window = domain.window().unwrap();",
        "Request::bind((), &mut window, &buffer, 0..1, Access::REMOTE_WRITE);",
        "Request::bind((), &mut window, &exposed, 0..1, Access::REMOTE_WRITE);";
    sending_leases_to_another_thread:
        "fn send<T: Send>() {}",
        "send::<CompletionQueue<Lease>>();",
        "send::<CompletionQueue<Buffers>>();";
}
