//! Elementwise functions, each beside its derivative.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pointwise {
    Or,
    And,
    Not,
    Less,
    AtMost,
    Greater,
    AtLeast,
    Equal,
    Unequal,
    Add,
    Sub,
    Mul,
    Div,
    Neg,
    Pow,
    Exp,
    Log,
    Sqrt,
    Abs,
    Floor,
    Cos,
    Tanh,
    Sigmoid,
    LogSigmoid,
    Min,
    Max,
    Clip,
    Where,
    Detach,
    Known,
    Fill,
}

/// Evaluates `$loop` with `$func` as a constant if it is a cheap function, so that the compiler makes a
/// vector loop for each. A GPU waits while a loss is computed for every token.
macro_rules! specialized {
    ($func:ident, $loop:expr) => {
        specialized!($func, $loop, Add Sub Mul Div Neg Abs Min Max Clip Where Detach Fill Less Greater)
    };
    ($func:ident, $loop:expr, $($cheap:ident)*) => {
        match $func {
            $(Pointwise::$cheap => {
                #[allow(non_upper_case_globals)]
                const $func: Pointwise = Pointwise::$cheap;
                $loop
            })*
            _ => $loop,
        }
    };
}

/// The arguments at each position. A function of fewer than three gets its first in place of the rest.
fn each([a, b, c]: [&[f64]; 3]) -> impl Iterator<Item = [f64; 3]> {
    a.iter().zip(b).zip(c).map(|((a, b), c)| [*a, *b, *c])
}

/// The value of `func` at each position of `args`.
pub(super) fn values(func: Pointwise, args: [&[f64]; 3]) -> Vec<f64> {
    specialized!(func, each(args).map(|args| func.apply(args)).collect())
}

/// The derivative of `func` with respect to argument `which` at each position, where its values are `ys`.
pub(super) fn derivatives(
    func: Pointwise,
    args: [&[f64]; 3],
    ys: &[f64],
    which: usize,
) -> Vec<f64> {
    let pick = |[a, b, c]: [f64; 3]| match which {
        0 => a,
        1 => b,
        _ => c,
    };
    specialized!(
        func,
        each(args).zip(ys).map(|(args, y)| pick(func.derivatives(args, *y))).collect()
    )
}

impl Pointwise {
    #[inline(always)]
    pub(super) fn apply(self, [a, b, c]: [f64; 3]) -> f64 {
        match self {
            Self::Known => f64::from(!a.is_nan()),
            Self::Fill if a.is_nan() => b,
            _ if a.is_nan() => f64::NAN,
            Self::Fill | Self::Detach => a,
            Self::Where if a != 0.0 => b,
            Self::Where => c,
            // Comparisons, `min`, `max` and `powf` would all turn a NaN into a number.
            _ if b.is_nan() || c.is_nan() => f64::NAN,
            Self::Or => f64::from(a != 0.0 || b != 0.0),
            Self::And => f64::from(a != 0.0 && b != 0.0),
            Self::Not => f64::from(a == 0.0),
            Self::Less => f64::from(a < b),
            Self::AtMost => f64::from(a <= b),
            Self::Greater => f64::from(a > b),
            Self::AtLeast => f64::from(a >= b),
            Self::Equal => f64::from(a == b),
            Self::Unequal => f64::from(a != b),
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Neg => -a,
            Self::Pow => a.powf(b),
            Self::Exp => a.exp(),
            Self::Log => a.ln(),
            Self::Sqrt => a.sqrt(),
            Self::Abs => a.abs(),
            Self::Floor => a.floor(),
            Self::Cos => a.cos(),
            Self::Tanh => a.tanh(),
            Self::Sigmoid => sigmoid(a),
            Self::LogSigmoid => a.min(0.0) - (-a.abs()).exp().ln_1p(),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Clip => a.max(b).min(c),
        }
    }

    /// The derivative with respect to each argument, where the function's value is `y`. Kinks
    /// follow PyTorch.
    #[inline(always)]
    fn derivatives(self, [a, b, c]: [f64; 3], y: f64) -> [f64; 3] {
        let unary = |derivative| [derivative, 0.0, 0.0];
        match self {
            Self::Or | Self::And | Self::Not | Self::Detach | Self::Known => [0.0; 3],
            Self::Less | Self::AtMost | Self::Greater | Self::AtLeast => [0.0; 3],
            Self::Equal | Self::Unequal | Self::Floor => [0.0; 3],
            Self::Add => [1.0, 1.0, 0.0],
            Self::Sub => [1.0, -1.0, 0.0],
            Self::Mul => [b, a, 0.0],
            Self::Div => [1.0 / b, -y / b, 0.0],
            Self::Neg => unary(-1.0),
            Self::Pow => {
                let by_base = if b == 0.0 { 0.0 } else { b * a.powf(b - 1.0) };
                let by_exponent = if a == 0.0 && b >= 0.0 { 0.0 } else { y * a.ln() };
                [by_base, by_exponent, 0.0]
            }
            Self::Exp => unary(y),
            Self::Log => unary(1.0 / a),
            Self::Sqrt => unary(0.5 / y),
            Self::Abs => unary(if a == 0.0 { 0.0 } else { a.signum() }),
            Self::Cos => unary(-a.sin()),
            Self::Tanh => unary(1.0 - y * y),
            Self::Sigmoid => unary(y * sigmoid(-a)),
            Self::LogSigmoid => unary(sigmoid(-a)),
            Self::Min | Self::Max if a == b => [0.5, 0.5, 0.0],
            Self::Min | Self::Max => [a == y, b == y, false].map(f64::from),
            Self::Clip => [b <= a && a <= c, a < b && b <= c, a > c || b > c].map(f64::from),
            Self::Where if a.is_nan() => [0.0; 3],
            Self::Where => [false, a != 0.0, a == 0.0].map(f64::from),
            Self::Fill => [!a.is_nan(), a.is_nan(), false].map(f64::from),
        }
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}
