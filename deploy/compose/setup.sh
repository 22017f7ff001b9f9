#!/bin/sh
# Makes the cell, and a folder for each service. Running it again keeps what is there.
set -eu

coordinator init --dir admin --kafka "$KAFKA" --redis "$REDIS" --replication 1

for service in worker api usage credentials supervisor runtime; do
  mkdir -p $service/keys
  cp admin/coordinator.toml $service/
done
cp admin/keys/cell.pem worker/keys/
cp admin/keys/api.pem api/keys/
cp admin/keys/enrolment.pem supervisor/keys/
[ -e runtime/key.pem ] || coordinator key generate runtime/key.pem > admin/runtime.pub
[ -e credentials/key.pem ] || coordinator key generate credentials/key.pem
[ -e credentials/ca/roots.json ] || coordinator ca init credentials/ca
mkdir -p trust
cp credentials/ca/bundle.pem trust/

[ -e credentials/credentials.yaml ] || echo 'version: 1' > credentials/credentials.yaml
cat > supervisor/supervisor.yaml <<END
version: 1
credentials: {address: "$CREDENTIALS", key: "$(coordinator key show credentials/key.pem)"}
END
[ -e admin/policy.yaml ] || cat > admin/policy.yaml <<END
version: 1
network_policies:
  example:
    endpoints:
      - {host: example.com, port: 443, protocol: rest, enforcement: enforce, access: read-only}
END
