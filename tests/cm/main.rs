//! Connections through rdma_cm. They need the kernel device and the addresses of the guest that
//! scripts/test-softroce boots, and so are ignored anywhere else.

/// Declares tests that run in the guest.
macro_rules! in_guest {
    ($(fn $name:ident() $body:block)*) => {$(
        #[test]
        #[ignore = "needs the guest of scripts/test-softroce"]
        fn $name() -> Result<(), Box<dyn std::error::Error>> {
            crate::support::assert_in_guest();
            $body;
            Ok(())
        }
    )*};
}

mod connections;
mod failures;
mod rping;
mod support;
