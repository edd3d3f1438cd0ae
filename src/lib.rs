//! An RDMA data-path engine.
