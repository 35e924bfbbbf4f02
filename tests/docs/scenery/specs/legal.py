from turnbuckle import Agent

agent = Agent("test", name="legal")
