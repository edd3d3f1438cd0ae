//! Tests of the rings over plain memory.
