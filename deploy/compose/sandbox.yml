# Runs users' code in the sandbox: docker compose -f docker-compose.yml -f deploy/compose/sandbox.yml up
# docs/deployment.md says what each line is for. The worker gets no capability, and is not root.
x-sandboxed: &sandboxed
  security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined, "no-new-privileges:true"]
  cap_drop: [ALL]
  devices: [/dev/net/tun]
  environment:
    PACELINE_ALLOW_USER_CODE: sandboxed
    # The other containers, and the host's address among them.
    PACELINE_SANDBOX_CLOSED: ${PACELINE_SUBNET:-10.184.70.0/24}

services:
  api:
    environment:
      PACELINE_ALLOW_USER_CODE: sandboxed
  worker: *sandboxed
  gpu-worker: *sandboxed

networks:
  default:
    ipam:
      config: [{subnet: "${PACELINE_SUBNET:-10.184.70.0/24}"}]
