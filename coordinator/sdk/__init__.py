"""The classes that users' programs call. `coordinator` exports them."""
