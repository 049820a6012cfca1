"""`crosscard bench --grpo`: whole steps of TRL's GRPO."""
