//! The functions of expressions, each with the level that it takes and the level that it gives.

use super::expr::{Expr, IntoExpr, untyped};
use super::level::{AtMost, Finer, Level, PerPrompt, PerSample, PerStep, PerToken, Reducible};

macro_rules! elementwise {
    ($($function:ident)*) => {$(
        #[doc = concat!("`", stringify!($function), "(x)`, for each value.")]
        pub fn $function<X: IntoExpr>(x: X) -> Expr<X::Level> {
            Expr::call(stringify!($function), [untyped(x)])
        }
    )*};
}

elementwise!(exp log sqrt abs floor cos tanh sigmoid logsigmoid detach known not);

macro_rules! binary {
    ($($function:ident $symbol:literal $meaning:literal;)*) => {$(
        #[doc = concat!($meaning, ", for each value.")]
        pub fn $function<A: IntoExpr, B: IntoExpr>(a: A, b: B) -> Expr<Finer<A::Level, B::Level>> {
            Expr::call($symbol, [untyped(a), untyped(b)])
        }
    )*};
}

binary! {
    min "min" "The smaller of `a` and `b`";
    max "max" "The larger of `a` and `b`";
    fill "fill" "`a`, or `b` where `a` is NaN";
    pow "^" "`a` to the power of `b`";
    lt "<" "1 where `a < b`, else 0";
    le "<=" "1 where `a <= b`, else 0";
    gt ">" "1 where `a > b`, else 0";
    ge ">=" "1 where `a >= b`, else 0";
    eq "==" "1 where `a == b`, else 0";
    ne "!=" "1 where `a != b`, else 0";
    and "and" "1 where neither `a` nor `b` is 0, else 0";
    or "or" "1 where `a` or `b` is not 0, else 0";
}

/// The level of the result of an elementwise function of three arguments.
type Finest<A, B, C> =
    Finer<<A as IntoExpr>::Level, Finer<<B as IntoExpr>::Level, <C as IntoExpr>::Level>>;

/// `x`, clamped between `low` and `high`.
pub fn clip<X: IntoExpr, A: IntoExpr, B: IntoExpr>(x: X, low: A, high: B) -> Expr<Finest<X, A, B>> {
    Expr::call("clip", [untyped(x), untyped(low), untyped(high)])
}

/// `a` where `condition` is not 0, and `b` elsewhere. A graph file calls it `where`.
pub fn if_else<C: IntoExpr, A: IntoExpr, B: IntoExpr>(
    condition: C,
    a: A,
    b: B,
) -> Expr<Finest<C, A, B>> {
    Expr::call("where", [untyped(condition), untyped(a), untyped(b)])
}

macro_rules! reductions {
    ($($over:literal, $input:ty => $output:ty: $($function:ident $(($extra:ident))?),*;)*) => {$($(
        #[doc = concat!("The function `", stringify!($function), "`, over ", $over, ".")]
        pub fn $function(
            x: impl IntoExpr<Level: Reducible<$input>>
            $(, $extra: impl IntoExpr<Level: AtMost<PerStep>>)?
        ) -> Expr<$output> {
            Expr::call(stringify!($function), [untyped(x) $(, untyped($extra))?])
        }
    )*)*};
}

reductions! {
    "each response's tokens", PerToken => PerSample:
        sum, mean, std, token_min, token_max, count, first, last, quantile(q), exceeds_rounding;
    "each response's tokens", PerToken => PerToken:
        position, tail;
    "each prompt's samples", PerSample => PerPrompt:
        group_sum, group_mean, group_std, group_min, group_max, group_count, group_quantile(q),
        nth(index);
    "each prompt's samples", PerSample => PerSample:
        group_position, group_rank, group_tail;
}

macro_rules! batch_reductions {
    ($($function:ident $(($extra:ident))?),*) => {$(
        #[doc = concat!("The function `", stringify!($function), "`, over the whole batch.")]
        pub fn $function(
            x: impl IntoExpr $(, $extra: impl IntoExpr<Level: AtMost<PerStep>>)?
        ) -> Expr<PerStep> {
            Expr::call(stringify!($function), [untyped(x) $(, untyped($extra))?])
        }
    )*};
}

batch_reductions! {
    batch_sum, batch_mean, batch_std, batch_min, batch_max, batch_count, batch_quantile(q)
}

/// Each value's rank in the whole batch: 0 for the largest.
pub fn batch_rank<X: IntoExpr>(x: X) -> Expr<<X::Level as Level>::Column> {
    Expr::call("batch_rank", [untyped(x)])
}

/// `x`, standardised over the whole batch.
pub fn whiten<X: IntoExpr>(x: X) -> Expr<<X::Level as Level>::Column> {
    Expr::call("whiten", [untyped(x)])
}

/// `x` at each response's last token, and 0 at the others.
pub fn at_end(x: impl IntoExpr<Level: AtMost<PerSample>>) -> Expr<PerToken> {
    Expr::call("at_end", [untyped(x)])
}

/// The number of the current step, from 1.
pub fn step() -> Expr<PerStep> {
    Expr::name("step")
}

/// In a loss or a `head`, each token's log-probability under the node's model.
pub fn logprob() -> Expr<PerToken> {
    Expr::name("logprob")
}

/// In a loss or a `head`, the entropy of the node's model at each token.
pub fn token_entropy() -> Expr<PerToken> {
    Expr::name("entropy")
}

/// In a loss or a `head`, what the node's critic or reward model gives at each token.
pub fn value() -> Expr<PerToken> {
    Expr::name("value")
}
