//! Hugging Face folders: downloads, weights, tokenizers, chat templates and encoder classifiers.
//!
//! Start from [`Pretrained::open`]. This crate knows file formats, and nothing of training, graphs
//! or devices.

mod checksum;
mod encoder;
mod hub;
mod labels;
mod pretrained;
mod tokenizer;
mod weights;

pub use encoder::Encoder;
pub use hub::dataset_files;
pub use labels::{Labels, Readout};
pub use pretrained::Pretrained;
pub use tokenizer::{Conversation, Tokenizer};
pub use weights::{Weights, WeightsWriter};
