//! The list of a model's tensors, and how a checkpoint stores them.
//!
//! Every tensor is a matrix with one row for each output; a vector is one column.

use crate::{Architecture, Head};

/// Tensors that are used together, and gathered together when they are sharded by ZeRO.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// The embeddings.
    Input,
    /// A transformer layer.
    Layer(usize),
    /// The final norm and the head.
    Output,
}

/// A module within a unit: it has a weight, and perhaps a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the usual names of a transformer's modules")]
pub enum Part {
    Embedding,
    Positions,
    AttentionNorm,
    Query,
    Key,
    Value,
    QueryNorm,
    KeyNorm,
    AttentionOut,
    FfnNorm,
    Gate,
    Up,
    Down,
    FinalNorm,
    Head,
}

/// Which of its module's tensors one is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// The weight.
    Weight,
    /// The bias.
    Bias,
    /// The factor of a low-rank adapter that reads the module's input.
    AdapterA,
    /// The factor that gives its output.
    AdapterB,
}

/// One parameter.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its name in the checkpoint, and which third of it where that fuses three.
    pub name: String,
    /// The unit that owns it.
    pub unit: Unit,
    /// Its module.
    pub part: Part,
    /// Which of the module's tensors it is.
    pub form: Form,
    /// It stays as in its files while the rest is trained, so it has no gradient and no moments, and
    /// is neither resharded nor saved.
    pub frozen: bool,
    /// Outputs.
    pub rows: usize,
    /// Inputs, or 1.
    pub cols: usize,
}

/// A tensor of a checkpoint: one or more of ours, stacked by rows.
#[derive(Clone, Debug)]
pub struct Stored {
    /// Its name as transformers writes it.
    pub name: String,
    /// Indices in [`Architecture::tensors`].
    pub tensors: Vec<usize>,
    /// Our rows are its columns. True of vectors, and of GPT-2's linear layers.
    pub transposed: bool,
    /// Its shape in the file.
    pub shape: Vec<usize>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Catalogue {
    pub(crate) tensors: Vec<Tensor>,
    stored: Vec<Stored>,
    adapters: Vec<Stored>,
}

impl Architecture {
    /// Every parameter, in the order of use, and then the adapters. A tied embedding is listed once.
    pub fn tensors(&self) -> &[Tensor] {
        &self.catalogue.tensors
    }

    /// The tensors of a checkpoint of this model.
    pub fn stored(&self) -> &[Stored] {
        &self.catalogue.stored
    }

    /// The adapters' tensors, under the names that PEFT gives them within a model.
    pub fn stored_adapters(&self) -> &[Stored] {
        &self.catalogue.adapters
    }

    /// The tensors that `unit` computes with, each with its index and its part there.
    pub fn used_by(&self, unit: Unit) -> impl Iterator<Item = (usize, Part, &Tensor)> {
        self.tensors().iter().enumerate().filter_map(move |(index, tensor)| {
            let as_head = unit == Unit::Output && self.is_tied(tensor);
            let part = if as_head { Part::Head } else { tensor.part };
            (as_head || tensor.unit == unit).then_some((index, part, tensor))
        })
    }

    /// Whether `tensor` serves as both the embedding and the head.
    pub fn is_tied(&self, tensor: &Tensor) -> bool {
        tensor.part == Part::Embedding && self.head == Head::Vocabulary { tied: true }
    }
}

impl Catalogue {
    pub(crate) fn of(model: &Architecture) -> Self {
        let mut catalogue = Self::default();
        let mut add = |unit, module: &str, parts: &[(Part, usize)], cols, bias| {
            let transposed = model.gpt2 && matches!(unit, Unit::Layer(_));
            catalogue.add(unit, format!("{module}.weight"), parts, cols, transposed);
            if bias {
                catalogue.add(unit, format!("{module}.bias"), parts, None, true);
            }
        };
        let Architecture { vocab, hidden, ffn, head_dim, .. } = *model;
        let (q, kv, wide) = (model.heads * head_dim, model.kv_heads * head_dim, Some(hidden));
        if model.gpt2 {
            add(Unit::Input, "transformer.wte", &[(Part::Embedding, vocab)], wide, false);
            add(Unit::Input, "transformer.wpe", &[(Part::Positions, model.positions)], wide, false);
        } else {
            add(Unit::Input, "model.embed_tokens", &[(Part::Embedding, vocab)], wide, false);
        }
        for layer in 0..model.layers() {
            let stack = if model.gpt2 { "transformer.h" } else { "model.layers" };
            let mut add = |module: &str, parts: &[(Part, usize)], cols, bias| {
                add(Unit::Layer(layer), &format!("{stack}.{layer}.{module}"), parts, cols, bias);
            };
            if model.gpt2 {
                add("ln_1", &[(Part::AttentionNorm, hidden)], None, true);
                add(
                    "attn.c_attn",
                    &[(Part::Query, q), (Part::Key, kv), (Part::Value, kv)],
                    wide,
                    true,
                );
                add("attn.c_proj", &[(Part::AttentionOut, hidden)], Some(q), true);
                add("ln_2", &[(Part::FfnNorm, hidden)], None, true);
                add("mlp.c_fc", &[(Part::Up, ffn)], wide, true);
                add("mlp.c_proj", &[(Part::Down, hidden)], Some(ffn), true);
                continue;
            }
            add("input_layernorm", &[(Part::AttentionNorm, hidden)], None, false);
            add("self_attn.q_proj", &[(Part::Query, q)], wide, model.qkv_bias);
            add("self_attn.k_proj", &[(Part::Key, kv)], wide, model.qkv_bias);
            add("self_attn.v_proj", &[(Part::Value, kv)], wide, model.qkv_bias);
            if model.qk_norm {
                add("self_attn.q_norm", &[(Part::QueryNorm, head_dim)], None, false);
                add("self_attn.k_norm", &[(Part::KeyNorm, head_dim)], None, false);
            }
            add("self_attn.o_proj", &[(Part::AttentionOut, hidden)], Some(q), model.out_bias);
            add("post_attention_layernorm", &[(Part::FfnNorm, hidden)], None, false);
            add("mlp.gate_proj", &[(Part::Gate, ffn)], wide, model.ffn_bias);
            add("mlp.up_proj", &[(Part::Up, ffn)], wide, model.ffn_bias);
            add("mlp.down_proj", &[(Part::Down, hidden)], Some(ffn), model.ffn_bias);
        }
        let final_norm = if model.gpt2 { "transformer.ln_f" } else { "model.norm" };
        add(Unit::Output, final_norm, &[(Part::FinalNorm, hidden)], None, model.gpt2);
        match model.head {
            Head::Vocabulary { tied: true } => {}
            Head::Vocabulary { tied: false } => {
                add(Unit::Output, "lm_head", &[(Part::Head, vocab)], wide, false);
            }
            Head::Scalars { outputs, .. } => {
                add(Unit::Output, "score", &[(Part::Head, outputs)], wide, false);
            }
        }
        catalogue
    }

    /// Gives each linear module of the layers an adapter. Modules that are stored as one share an A,
    /// which belongs to the first of them.
    pub(crate) fn adapt(&mut self, rank: usize) {
        for Stored { name, tensors, shape, .. } in &self.stored {
            let first = self.tensors[tensors[0]].clone();
            let (Unit::Layer(_), [_, _], Some(module)) =
                (first.unit, &shape[..], name.strip_suffix(".weight"))
            else {
                continue;
            };
            let [a, b] = ["A", "B"].map(|factor| format!("{module}.lora_{factor}.weight"));
            let (at, cols) = (self.tensors.len(), first.cols);
            self.tensors.push(Tensor {
                name: a.clone(),
                form: Form::AdapterA,
                rows: rank,
                ..first
            });
            for index in tensors {
                let weight = self.tensors[*index].clone();
                let name = weight.name.replacen(name, &b, 1);
                self.tensors.push(Tensor { name, form: Form::AdapterB, cols: rank, ..weight });
            }
            let rows = tensors.iter().map(|index| self.tensors[*index].rows).sum();
            let factors =
                [(a, at..at + 1, [rank, cols]), (b, at + 1..self.tensors.len(), [rows, rank])];
            self.adapters.extend(factors.map(|(name, tensors, shape)| Stored {
                name,
                tensors: tensors.collect(),
                transposed: false,
                shape: shape.into(),
            }));
        }
    }

    /// Adds a stored tensor of `parts`, each with its rows. No `cols` means a vector.
    fn add(
        &mut self,
        unit: Unit,
        name: String,
        parts: &[(Part, usize)],
        cols: Option<usize>,
        transposed: bool,
    ) {
        let first = self.tensors.len();
        self.tensors.extend(parts.iter().map(|&(part, rows)| Tensor {
            name: if parts.len() > 1 { format!("{name}[{part:?}]") } else { name.clone() },
            unit,
            part,
            form: if name.ends_with(".bias") { Form::Bias } else { Form::Weight },
            frozen: false,
            rows,
            cols: cols.unwrap_or(1),
        }));
        let rows = parts.iter().map(|(_, rows)| rows).sum();
        let shape = match cols {
            None => vec![rows],
            Some(cols) if transposed => vec![cols, rows],
            Some(cols) => vec![rows, cols],
        };
        let tensors = (first..self.tensors.len()).collect();
        self.stored.push(Stored { name, tensors, transposed: transposed || cols.is_none(), shape });
    }
}
