tools:
  refund: {effects: [payments.refund], target: order_id}
grants:
  - {effect: payments.refund, when: {amount: {min: 0, max: 50}}}
