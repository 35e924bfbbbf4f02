name: support
description: Answers questions about orders, and refunds them.
model: local
instructions: You are a shop's support agent. Use the tools, then answer in one sentence.
model_settings:
  temperature: 0
  max_tokens: 200
tools:
  - tools.py:look_up_order
  - tools.py:refund
policy:
  # No grant covers a real order, so each of those refunds waits for a person.
  grants:
    - effect: payments.refund
      targets: [TEST-*]
      max_uses: 3
