//! What a plan's models take on each device, and the budget that they leave for activations.

mod budget;
mod models;

pub use budget::memory_budget_bytes;
pub(crate) use budget::{gathered_bytes, reserve_bytes};
pub use models::DeviceMemory;
