// Package fence is a sandbox runtime's side of ownership. It accepts one owner at a time, and never
// an epoch after a higher one.
//
// A fence starts frozen. A supervisor shows a grant, and proves that it holds the grant's key. The
// fence then shuts out every older epoch and signs a receipt. It thaws only on the cell's activation
// for that receipt.
package fence

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

const maxChallenges = 64

// Config describes the sandbox that a fence guards.
type Config struct {
	// Key is the runtime's own, whose public half the authority gave at admission.
	Key   ed25519.PrivateKey
	Roots []ed25519.PublicKey

	Cell, Workspace, Sandbox, Generation string

	// Epoch is the last that SaveEpoch was given, or 0.
	Epoch uint64
	// SaveEpoch, if it is set, must store a new highest epoch durably, outside memory snapshots.
	SaveEpoch func(epoch uint64) error
}

// A Fence is safe for concurrent use. Every error from its methods is a refusal.
type Fence struct {
	config Config
	now    func() time.Time

	mu         sync.Mutex
	epoch      uint64
	floor      uint64 // the lowest serial of a cell key that is not revoked
	holder     *claims
	thawed     bool
	nonce      []byte
	challenges []string
}

// New returns a frozen fence.
func New(config Config) *Fence {
	f := &Fence{config: config, now: time.Now}
	f.Suspend(config.Epoch)
	return f
}

// Challenge returns text for a supervisor to prove. It is good for one Accept.
func (f *Fence) Challenge() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	challenge := rand.Text()
	f.challenges = append(f.challenges[max(0, len(f.challenges)-maxChallenges+1):], challenge)
	return challenge
}

// Accept shuts out every epoch before the grant's, freezes, and returns the receipt.
func (f *Fence) Accept(grant, proof string) (receipt string, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	granted, err := f.open(grantKind, grant)
	if err != nil {
		return "", err
	}
	if err := f.checkProof(granted, grant, proof); err != nil {
		return "", err
	}
	switch {
	case f.holder != nil && f.holder.session == granted.session:
		// The owner is attaching again, perhaps long after its grant was issued.
		if granted.AuthEpoch < f.holder.AuthEpoch || granted.PolicyRevision < f.holder.PolicyRevision {
			return "", errors.New("the grant is for an older revision than one already accepted")
		}
	case granted.Epoch <= f.epoch:
		return "", fmt.Errorf("epoch %d is shut out", granted.Epoch)
	case f.now().Unix() > granted.Expires:
		return "", errors.New("the grant has expired")
	}
	f.thawed = false
	if granted.Epoch > f.epoch {
		f.holder, f.epoch = nil, granted.Epoch
		if save := f.config.SaveEpoch; save != nil {
			if err := save(f.epoch); err != nil {
				return "", fmt.Errorf("saving the epoch: %w", err)
			}
		}
	}
	f.holder = &granted
	return sign(f.config.Key, header{Type: receiptKind.typ()}, struct {
		session
		Audience string `json:"aud"`
		Nonce    binary `json:"nonce"`
	}{granted.session, receiptKind.audience, f.nonce})
}

// Activate thaws the fence, if activation shows that the cell accepted its latest receipt.
func (f *Fence) Activate(activation string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	activated, err := f.open(activationKind, activation)
	switch {
	case err != nil:
		return err
	case f.holder == nil || f.holder.session != activated.session:
		return fmt.Errorf("epoch %d holds no grant here", activated.Epoch)
	case !bytes.Equal(activated.Nonce, f.nonce):
		return errors.New("the activation predates this runtime's last start or suspend")
	}
	f.thawed = true
	return nil
}

// Check returns nil only if epoch is the active one. Call it before acting for a supervisor.
func (f *Fence) Check(epoch uint64) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if epoch != f.epoch {
		return fmt.Errorf("epoch %d is shut out", epoch)
	}
	if !f.thawed {
		return fmt.Errorf("the runtime is frozen at epoch %d", epoch)
	}
	return nil
}

// Freeze is for when the owner's connection is lost. It, or a successor, may attach again.
func (f *Fence) Freeze() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.thawed = false
}

// Suspend freezes until a higher epoch comes. Call it before the sandbox's memory is saved, and
// again after it is restored, with the last epoch that SaveEpoch was given.
func (f *Fence) Suspend(saved uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.epoch, f.thawed, f.holder, f.challenges = max(f.epoch, saved), false, nil, nil
	f.nonce = make([]byte, 16)
	rand.Read(f.nonce)
}

// open verifies a token of the cell's, whose header has a root's certificate for the signing key.
func (f *Fence) open(k kind, token string) (found claims, err error) {
	head, err := headerOf(k, token)
	if err != nil {
		return found, err
	}
	issuer, err := headerOf(certificateKind, head.Certificate)
	if err != nil {
		return found, err
	}
	root := slices.IndexFunc(f.config.Roots, func(key ed25519.PublicKey) bool { return keyID(key) == issuer.KeyID })
	if root < 0 {
		return found, errors.New("no trusted root key signed the certificate")
	}
	certificate, err := verify(certificateKind, head.Certificate, f.config.Roots[root], f.config.Cell)
	if err != nil {
		return found, err
	}
	if certificate.Role != "cell" || certificate.Serial < f.floor {
		return found, errors.New("the certificate is not for a current cell key")
	}
	if found, err = verify(k, token, certificate.Key, f.config.Cell); err != nil {
		return found, err
	}
	f.floor = max(f.floor, min(head.Floor, certificate.Serial))
	if c := f.config; found.Workspace != c.Workspace || found.Sandbox != c.Sandbox || found.Generation != c.Generation {
		return found, fmt.Errorf("the %s is for another workspace, sandbox or generation", k.name)
	}
	return found, nil
}

func (f *Fence) checkProof(granted claims, grant, proof string) error {
	proved, err := verify(proofKind, proof, granted.ReplicaKey, f.config.Cell)
	if err != nil {
		return err
	}
	if digest := sha256.Sum256([]byte(grant)); !bytes.Equal(proved.GrantDigest, digest[:]) {
		return errors.New("the proof is for another grant")
	}
	at := slices.Index(f.challenges, proved.Challenge)
	if at < 0 {
		return errors.New("the proof answers no open challenge")
	}
	f.challenges = slices.Delete(f.challenges, at, at+1)
	return nil
}
