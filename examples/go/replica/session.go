package replica

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	pb "sandbox-coordinator/examples/go/sidecarpb"
)

var (
	// ErrFenced means that the replica may not act for the session at this moment.
	ErrFenced = errors.New("fenced")
	// ErrRuntimeGone, wrapped in a handler's error, stops the sandbox's generation for good.
	ErrRuntimeGone = errors.New("the runtime is gone")
)

// A RejectedError, in a handler's error, says that these terms cannot be enforced.
type RejectedError struct {
	Terms *pb.Terms
	Why   string
}

func (e *RejectedError) Error() string { return "the policy cannot be enforced: " + e.Why }

const (
	// restBeforeIdle saves two messages for each piece of work that follows closely on another.
	restBeforeIdle = 250 * time.Millisecond
	maxMessage     = 2048
	maxToken       = 16 << 10
)

// A Session is this replica's ownership of one sandbox, at one epoch. It is safe for concurrent use.
type Session struct {
	// Info describes the sandbox, and has the terms that the session starts with.
	Info *pb.Started

	replica   *replica
	number    uint64
	ctx       context.Context
	cancel    context.CancelCauseFunc
	proving   sync.Mutex
	proofs    chan *pb.Proof
	activated chan string
	revisions chan *pb.Terms

	mu       sync.Mutex
	active   bool
	terms    *pb.Terms // the last that were acknowledged
	wanted   uint64    // the highest revision that the sidecar has named
	move     pb.Move_State
	working  int
	saidBusy bool
	rest     *time.Timer
}

func newSession(ctx context.Context, r *replica, number uint64, info *pb.Started) *Session {
	s := &Session{
		Info:      info,
		replica:   r,
		number:    number,
		proofs:    make(chan *pb.Proof, 1),
		activated: make(chan string, 1),
		revisions: make(chan *pb.Terms, 1),
		terms:     info.GetTerms(),
	}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	return s
}

// Check returns the terms to act under, or an error that wraps ErrFenced. Call it before each act.
// The process can pause right after it returns, so pass the epoch to whatever is acted on.
func (s *Session) Check() (*pb.Terms, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.ctx.Err() != nil:
		return nil, fmt.Errorf("%w: %w", ErrFenced, context.Cause(s.ctx))
	case !s.active:
		return nil, fmt.Errorf("%w: the session is not activated yet", ErrFenced)
	case s.terms.GetRevision() < s.wanted:
		return nil, fmt.Errorf("%w: revision %d is not acknowledged yet", ErrFenced, s.wanted)
	case Now() >= s.replica.deadline.Load():
		return nil, fmt.Errorf("%w: the deadline has passed", ErrFenced)
	}
	return s.terms, nil
}

// Prove answers a runtime's challenge, and returns the grant that the proof goes with.
func (s *Session) Prove(challenge string) (grant, proof string, err error) {
	s.proving.Lock()
	defer s.proving.Unlock()
	s.send(&pb.Request{Kind: &pb.Request_Prove{Prove: &pb.Prove{Challenge: shortened(challenge)}}})
	select {
	case answer := <-s.proofs:
		return answer.GetGrant(), answer.GetProof(), nil
	case <-s.ctx.Done():
		return "", "", context.Cause(s.ctx)
	}
}

// Activate waits until the cell has accepted the runtime's receipt, and returns the token that
// thaws the runtime. Both are empty in a pool that waives receipts. Call it once.
func (s *Session) Activate(receipt string) (activation string, err error) {
	s.send(&pb.Request{Kind: &pb.Request_Activate{Activate: &pb.Activate{Receipt: strings.ToValidUTF8(receipt[:min(len(receipt), maxToken)], "?")}}})
	select {
	case activation = <-s.activated:
		return activation, nil
	case <-s.ctx.Done():
		return "", context.Cause(s.ctx)
	}
}

// Revisions delivers the newest terms. Check fails from their arrival until they are acknowledged.
func (s *Session) Revisions() <-chan *pb.Terms {
	return s.revisions
}

// Acknowledge reports that the handler enforces terms, and has closed what only older ones allowed.
func (s *Session) Acknowledge(terms *pb.Terms) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if revision := terms.GetRevision(); revision > s.terms.GetRevision() {
		s.terms = terms
		s.send(&pb.Request{Kind: &pb.Request_Acknowledge{Acknowledge: &pb.Acknowledge{Revision: revision}}})
	}
}

// Busy marks work in flight until done is called. A planned move waits for it. Call Check after
// Busy, and finish the work before done, which may end the session.
func (s *Session) Busy() (done func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.working++
	s.sayBusy(true)
	return sync.OnceFunc(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.working--
		s.leaveIfQuiet()
		if s.rest == nil {
			s.rest = time.AfterFunc(restBeforeIdle, s.rested)
		} else {
			s.rest.Reset(restBeforeIdle)
		}
	})
}

// MoveImminent reports whether a move's deadline is so near that no new work should start.
func (s *Session) MoveImminent() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.move == pb.Move_IMMINENT
}

// Explain shows in the sandbox's status what is wrong, or with "" that nothing is any more.
func (s *Session) Explain(message string) {
	s.send(&pb.Request{Kind: &pb.Request_Explain{Explain: &pb.Explain{Message: shortened(message)}}})
}

func (s *Session) apply(event *pb.Event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch kind := event.GetKind().(type) {
	case *pb.Event_Proof:
		replace(s.proofs, kind.Proof)
	case *pb.Event_Activated:
		s.active = true
		replace(s.activated, kind.Activated.GetActivation())
	case *pb.Event_Outdated:
		s.wanted = max(s.wanted, kind.Outdated.GetRevision())
	case *pb.Event_Revised:
		s.wanted = max(s.wanted, kind.Revised.GetTerms().GetRevision())
		replace(s.revisions, kind.Revised.GetTerms())
	case *pb.Event_Move:
		s.move = kind.Move.GetState()
		s.leaveIfQuiet()
	case *pb.Event_Ended:
		s.end(kind.Ended.GetMessage(), &pb.Request{Kind: &pb.Request_Stopped{Stopped: &pb.Stopped{}}})
	}
}

func (s *Session) release(err error) {
	release := &pb.Release{}
	if err != nil {
		release.Message = shortened(err.Error())
	}
	var rejected *RejectedError
	switch {
	case errors.As(err, &rejected):
		release.Reason, release.Revision = pb.Release_POLICY_REJECTED, rejected.Terms.GetRevision()
	case errors.Is(err, ErrRuntimeGone):
		release.Reason = pb.Release_RUNTIME_GONE
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.end("the handler has returned", &pb.Request{Kind: &pb.Request_Release{Release: release}})
}

func (s *Session) rested() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sayBusy(s.working > 0)
}

// The methods from here on need s.mu to be held, apart from send.

func (s *Session) sayBusy(busy bool) {
	if busy != s.saidBusy {
		s.saidBusy = busy
		s.send(&pb.Request{Kind: &pb.Request_Busy{Busy: &pb.Busy{Busy: busy}}})
	}
}

func (s *Session) leaveIfQuiet() {
	if s.move != pb.Move_NONE && s.working == 0 {
		release := &pb.Release{Reason: pb.Release_QUIET}
		s.end("the session has moved", &pb.Request{Kind: &pb.Request_Release{Release: release}})
	}
}

// end makes Check fail, and only then tells the sidecar, which may give the sandbox away at once.
func (s *Session) end(why string, report *pb.Request) {
	if s.ctx.Err() == nil {
		s.cancel(errors.New(why))
		s.send(report)
		s.replica.forget(s.number)
	}
}

func (s *Session) send(request *pb.Request) {
	request.Session = s.number
	s.replica.send(request)
}

// replace puts value in a channel of capacity 1 that has no other sender, in place of any that waits.
func replace[T any](channel chan T, value T) {
	select {
	case <-channel:
	default:
	}
	channel <- value
}

// shortened also makes the text valid UTF-8, without which protobuf would refuse the whole batch.
func shortened(message string) string {
	return strings.ToValidUTF8(message[:min(len(message), maxMessage)], "?")
}
