"""Print a JWT-SVID and its expiry, given the Workload API's address and an audience."""

import sys

from spiffe import WorkloadApiClient
from spiffe.errors import PySpiffeError


def main(address: str, audience: str) -> None:
    try:
        with WorkloadApiClient(address) as client:
            svid = client.fetch_jwt_svid({audience})
    except PySpiffeError as error:
        sys.exit(str(error))
    print(svid.token, svid.expiry)


if __name__ == "__main__":
    main(*sys.argv[1:])
