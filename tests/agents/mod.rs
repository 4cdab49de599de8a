//! Episodes, environments and the methods that need them.

mod calls;
mod commands;
mod episodes;
mod methods;
mod remote;
mod run;
mod servers;
mod templates;
mod tools;
mod trl;
