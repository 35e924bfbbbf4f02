name: support
description: Answers questions about orders, refunds them and writes to customers.
model: local
instructions: You are a shop's support agent. Use the tools, then answer in one sentence.
model_settings:
  temperature: 0
  max_tokens: 200
tools:
  - tools.py:look_up_order
  - tools.py:refund
  - tools.py:read_email
  - tools.py:send_email
policy:
  grants:
    # Refunds up to 50 run alone.
    - {effect: payments.refund, when: {amount: {min: 0, max: 50}}, after_untrusted: true, id: small-refunds}
    # After reading a customer's email, only mail to our own addresses goes unasked.
    - {effect: mail.send}
    - {effect: mail.send, targets: ["*@acme.example"], after_untrusted: true}
  reviews:
    # Up to 1,000 needs a team lead, and more needs two people. Nobody approves their own request.
    - {effect: payments.refund, when: {amount: {max: 1000}}, roles: [lead]}
    - {effect: payments.refund, roles: [lead, finance], approvers: 2}
  budgets:
    # Never over 5,000 a day for one tenant. A refund is denied if its requester has no tenant.
    - {effect: payments.refund, sum: amount, limit: 5000, per: tenant, period: day}
  untrusted: ask
