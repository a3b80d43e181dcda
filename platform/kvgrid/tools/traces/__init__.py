"""Traffic as block ids and lengths: reading it, writing it, and reshaping it. `bench` and `plan` share this."""
