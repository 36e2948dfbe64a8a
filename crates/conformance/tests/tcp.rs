//! NVMe/TCP passes the suite, plainly and with everything that it can negotiate.

mod plain {
    longbus_conformance::conformance_tests!(longbus_conformance::tcp::Tcp::default());
}

mod split_at_any_byte {
    use longbus_conformance::tcp::Tcp;

    longbus_conformance::conformance_tests!(Tcp { split: true, ..Tcp::default() });
}

mod split_with_digests_and_padding {
    use longbus_conformance::tcp::Tcp;

    longbus_conformance::conformance_tests!(Tcp {
        split: true,
        digests: 3,
        hpda: 11,
        ..Tcp::default()
    });
}
