// Stored factors and soft caps.

KERNEL(scale_by_value, 256, struct Values values; const float* factor; i64 len;) {
  EACH_IN_GRID(i, a.len) set_value(a.values, i, value_at(a.values, i) * a.factor[0]);
}

KERNEL(soft_cap_values, 256, struct Values values; i64 len; double cap;) {
  float cap = (float)a.cap;
  EACH_IN_GRID(i, a.len) set_value(a.values, i, cap * tanhf(value_at(a.values, i) / cap));
}

KERNEL(soft_cap_backward, 256, struct Values d, capped; i64 len; double cap;) {
  EACH_IN_GRID(i, a.len) {
    float ratio = value_at(a.capped, i) / (float)a.cap;
    set_value(a.d, i, value_at(a.d, i) * (1.0f - ratio * ratio));
  }
}
