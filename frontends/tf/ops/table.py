from bridge.frontends.registry import OpTable

op = OpTable()
