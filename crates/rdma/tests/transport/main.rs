//! NVMe/RDMA on the engine: the conformance suite, what only this transport does, and our host.

mod host;
mod link;
mod protocol;

mod plain {
    longbus_conformance::conformance_tests!(crate::link::Rdma::default());
}

mod lists_windows_and_few_credits {
    longbus_conformance::conformance_tests!(crate::link::Rdma {
        lists: true,
        invalidate: true,
        offer: Some(|offer| offer.responder_resources = 2),
        ..Default::default()
    });
}
