version: v2
lint:
  use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC]
  # The services are called Compiler and Runner.
  except: [SERVICE_SUFFIX]
